import gc
import os
import pathlib

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jaxmdp.core import blocks
from jaxmdp.core.failures import mark_failures
from jaxmdp.engine import accelerator
from jaxmdp.engine.target import map_as_on
from jaxmdp.models import build, computed

# Several workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--optimized",
        action="store_true",
        help="compile with all of XLA's optimizations on a CPU, as is always done on a GPU",
    )


def pytest_configure(config):
    # Tracing allocates many long-lived objects, which the default threshold scans repeatedly.
    gc.set_threshold(100_000)
    if hasattr(config, "cache") and jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Apply `slow_except` before `-m` selects."""
    for item in items:
        marker = item.get_closest_marker("slow_except")
        if marker and item.callspec.id not in marker.args:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def configure_optimizations(pytestconfig):
    """A fixture and not a hook, so that the xdist controller initializes no backend."""
    is_optimized = pytestconfig.getoption("optimized") or jax.default_backend() != "cpu"
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


@pytest.fixture(scope="module", autouse=True)
def limit_memory_mappings():
    """Each compiled program maps memory, and Linux allows a process 65,530 mappings by default."""
    mappings = pathlib.Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def float64_by_default():
    jax.config.update("jax_enable_x64", True)


@pytest.fixture
def float32():
    """JAX's default mode."""
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def default_promotion():
    """The lenient rules that users' own code runs under."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(params=["float64", "float32"])
def dtype(request):
    jax.config.update("jax_enable_x64", request.param == "float64")
    return np.dtype(request.param)


@pytest.fixture(params=["cpu", "gpu"])
def mapping(request):
    """Each platform's way of mapping a batch, on whatever device is here."""
    with map_as_on(request.param):
        yield request.param


@pytest.fixture
def no_fallback(monkeypatch):
    """A member that an accelerator's attempt does not certify gets NaN, not the general method."""

    def reject_uncertified(task, strategy, results, is_certified):
        return mark_failures((~is_certified).astype(np.int32), results)

    monkeypatch.setattr(accelerator, "_finish_batch", reject_uncertified)
    monkeypatch.setattr(accelerator, "_compiled_finish", reject_uncertified)


@pytest.fixture
def never_stored(monkeypatch):
    """Small functions take the path of those too large to store, in several blocks."""
    monkeypatch.setattr(build, "_STORED", 0)
    monkeypatch.setattr(build, "_STORED_IF_TRACED", 0)
    monkeypatch.setattr(computed, "_CHAIN_BYTES", 2500)
    monkeypatch.setattr(blocks, "_BLOCK", 100)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
