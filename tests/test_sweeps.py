"""Sweeps and their stores, in one process with two devices."""

import errno
import functools
import json
import os
import pathlib
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp.core import machine
from jaxmdp.core.failures import ignore_statuses, mark_failures
from jaxmdp.core.files import atomic_write
from jaxmdp.sweeps import store as stores
from jaxmdp.sweeps import sweep as sweeping
from jaxmdp.sweeps.computation import Computation
from jaxmdp.sweeps.members import Members
from tests import models, reference
from tests.test_design import one_state

NUMBERS = jm.grid(y=range(5), x=[0.5, 1.5, 2.5])
FORMAT_1_STORE = pathlib.Path(__file__).parent / "saved" / "sweep_1"


def powers(p):
    return {"power": p["x"] ** p["y"].astype(float), "table": jnp.full((2, 2), p["y"])}


def contents(folder):
    return {file.name: (file.read_bytes(), file.stat().st_ino) for file in folder.iterdir()}


@pytest.mark.smoke
@pytest.mark.slow_except("float32")
def test_a_grid_of_models_is_labelled_and_matches_the_reference(rng, dtype, capsys, caplog):
    P, R = models.full_rows(rng, 5, 2)
    scales = np.array([1, np.nan, -2, 3, 4])

    def plan(p):
        solution = jm.solve(jm.MDP(P, p["rewards"] * p["scale"], 0.9))
        return {"policy": solution.policy, "values": jnp.nan_to_num(solution.values)}

    params = jm.grid(scale=scales, rewards=np.stack([R, R + 1, 2 * R]))
    found = jm.sweep(plan, params, chunk_size=4)
    table = found.to_xarray()
    assert table["values"].dims == ("scale", "rewards", "values_dim_0")
    exact = reference.optimal_values(P, -2 * (R + 1), 0.9).astype(float)
    assert_allclose(table["values"].sel(scale=-2, rewards=1), exact, rtol=2e-5)
    assert_array_equal(found.failed, np.isnan(scales).repeat(3))
    assert (found.num_failed, found.outputs["values"].dtype) == (3, dtype)
    assert "3 of 15 members failed" in caplog.text
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_keys_gradients_and_design_runs_are_swept(capsys):
    def fit(p):
        target = jax.random.uniform(p["key"])

        def loss(_, solution):
            return (solution.values[0] - target) ** 2

        found = jm.design(one_state, loss, p["start"], optax.sgd(0.125), 2)
        return found.params, jax.grad(lambda r: jm.solve(one_state(r)).values[0])(target)

    keys = jax.random.split(jax.random.key(0), 7)
    found = jm.sweep(fit, {"key": keys, "start": [1.0] * 6 + [np.inf]}, progress=True)
    assert_allclose(found.outputs[0][:6], jax.vmap(jax.random.uniform)(keys[:6]) / 2, rtol=1e-8)
    assert_allclose(found.outputs[1], 2)
    assert_array_equal(found.failed, np.arange(7) == 6)
    assert "7/7" in capsys.readouterr().err


def fail_if_negative(x):
    """Report a failure as a solve does, with an integer result that cannot hold NaN."""
    return mark_failures((x < 0).astype(jnp.int32), jnp.int32(7))


def count_in_while_loop(x):
    def run_body(carry):
        return carry[0] + 1, carry[1] + fail_if_negative(x + carry[0])

    return jax.lax.while_loop(lambda carry: carry[0] < x + 3, run_body, (0.0, jnp.int32(0)))[1]


def scale_by_result(x):
    return x * fail_if_negative(x).astype(float)


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(jax.jit(fail_if_negative)),
        jax.grad(jax.jit(scale_by_result)),
        jax.grad(jax.checkpoint(scale_by_result)),
        jax.custom_jvp(fail_if_negative),
        jax.custom_batching.sequential_vmap(fail_if_negative),
        lambda x: jax.lax.scan(lambda c, y: (c + y, fail_if_negative(c)), x, jnp.ones(3)),
        lambda x: jax.lax.cond(x < 0, lambda x: fail_if_negative(-x * x), fail_if_negative, x),
        lambda x: jax.lax.while_loop(lambda c: fail_if_negative(c) > 7, lambda c: c + 1, x),
        count_in_while_loop,
        lambda x: jax.vmap(count_in_while_loop)(x + jnp.arange(2.0)),
    ],
)
def test_failure_inside_a_transform_marks_its_member(function):
    if isinstance(function, jax.custom_jvp):
        function.defjvps(None)
    # Tracing first fills JAX's caches, so that the sweep runs none of the Python code.
    expected = jax.jit(jax.vmap(function))(np.array([1.0, -1.0]))
    result = jm.sweep(function, [1.0, -1.0])
    assert_array_equal(result.failed, [False, True])
    chex.assert_trees_all_equal(result.outputs, expected)


def test_invalid_model_under_jit_fails_although_only_its_policy_is_returned():
    @jax.jit
    def get_policy(probability):
        return jm.solve(jm.MDP(probability.reshape(1, 1, 1), [[1.0]], 0.5), horizon=1).policy

    assert_array_equal(jm.sweep(get_policy, [1.0, 2.0]).failed, [False, True])


def test_handled_failure_does_not_mark_its_member():
    @jax.jit
    def handle_failure(x):
        with ignore_statuses():
            return jax.jit(fail_if_negative)(x)

    assert not jm.sweep(jax.vmap(handle_failure), [[-1.0]]).failed.any()


def test_it_traces_and_compiles_once_but_sees_a_changed_closure(caplog):
    @chex.assert_max_traces(n=2)
    def shift(x):
        return x + offset

    with jax.log_compiles():
        for offset in np.eye(2):
            assert_array_equal(jm.sweep(shift, np.zeros(101), chunk_size=8).outputs, [offset] * 101)
    assert caplog.text.count("XLA compilation of jit(_run_blocks)") == 1


def test_a_vast_grid_is_free_to_make_and_its_results_are_refused():
    vast = jm.grid(**dict.fromkeys("abcde", range(1000)))
    assert len(vast) == 10**15
    with pytest.raises(MemoryError, match="Return less"):
        jm.sweep(lambda p: p["a"], vast)
    assert jm.sweep(lambda x: x[None], np.zeros(0)).outputs.shape == (0, 1)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"a": np.zeros(2), "b": np.zeros(3)}, "one length.*use grid"),
        ({"a": np.zeros(2), "b": 1.0}, "b has no axis"),
        (np.array(["low", "high"]), "real numbers"),
        (np.array([2**40]), "does not fit in int32"),
        ({}, "no parameters"),
    ],
)
def test_bad_parameters_are_named(params, message):
    with pytest.raises(ValueError, match=message):
        jm.sweep(lambda p: p, params)


@pytest.mark.parametrize(
    ("membership", "mount_type", "limit_name", "usage_name", "prefix", "unlimited"),
    [
        ("0:", "cgroup2 cgroup2 rw", "max", "current", "", "max"),
        (
            "4:memory",
            "cgroup cgroup rw,memory",
            "limit_in_bytes",
            "usage_in_bytes",
            "total_",
            2**63,
        ),
    ],
)
@pytest.mark.parametrize("root", ["/", "/container/"])
def test_free_memory_respects_the_limit_of_an_ancestor_cgroup(
    tmp_path, monkeypatch, membership, mount_type, limit_name, usage_name, prefix, unlimited, root
):
    monkeypatch.setattr(machine, "_PROCESS_DIRECTORY", tmp_path)
    assert machine.free_memory() > 10_000
    (tmp_path / "cgroup").write_text(f"{membership}:{root}job/step\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {tmp_path} rw - {mount_type}\n")
    for directory, limit in (tmp_path / "job", 10_000), (tmp_path / "job" / "step", unlimited):
        directory.mkdir()
        (directory / f"memory.{limit_name}").write_text(f"{limit}\n")
        (directory / f"memory.{usage_name}").write_text("7000\n")
        (directory / "memory.stat").write_text(f"anon 6000\n{prefix}inactive_file 1000\n")
    assert machine.free_memory() == 4000


def test_processes_on_one_node_divide_its_free_memory(monkeypatch):
    monkeypatch.setattr(sweeping, "free_memory", lambda: 1200)
    monkeypatch.setattr(sweeping, "_from_all_hosts", lambda x: np.array([x, x, x, x + 1]))
    assert sweeping._get_memory_budget() == 400


def test_a_store_opens_as_a_table_even_if_memory_cannot_hold_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "free_memory", lambda: 100)
    found = jm.sweep(powers, NUMBERS, store=tmp_path, chunk_size=4)
    table = pandas.read_parquet(tmp_path)
    assert list(table) == ["member", "x", "y", "power", "table", "failed"]
    assert_array_equal(table["member"], range(15))
    assert_allclose(table["power"], table["x"] ** table["y"])
    with pytest.raises(MemoryError, match="Read the store"):
        found.to_xarray()


@pytest.mark.parametrize("name", ["_sweep.json", f"chunk-{4:019}.parquet"])
def test_any_damage_is_mended_and_nothing_else_is_redone(tmp_path, name):
    whole = jm.sweep(powers, NUMBERS, store=tmp_path, chunk_size=4).to_xarray()
    before = contents(tmp_path)
    data = before[name][0]
    damaged = [b"", data[:-1], data[: len(data) // 2], bytes(len(data))]
    if name != "_sweep.json":
        damaged += [data[:i] + bytes(16) + data[i + 16 :] for i in range(0, len(data), 97)]
    for torn in damaged:
        (tmp_path / name).write_bytes(torn)
        assert jm.sweep(powers, NUMBERS, store=tmp_path).to_xarray().identical(whole)
    assert contents(tmp_path) | {name: None} == before | {name: None}


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def fill(descriptor):
        if len(list(tmp_path.glob("chunk*"))) >= 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill)
        with pytest.raises(OSError, match="Run again"):
            jm.sweep(powers, NUMBERS, store=tmp_path, chunk_size=2)
    before, found = contents(tmp_path), jm.sweep(powers, NUMBERS, store=tmp_path)
    assert found.to_xarray().identical(jm.sweep(powers, NUMBERS).to_xarray())
    assert before.items() < contents(tmp_path).items()


def test_store_works_without_links_modes_or_fsync_and_beside_system_files(tmp_path, monkeypatch):
    def raise_error(code, *args, **kwargs):
        raise OSError(code, os.strerror(code))

    for name, code in ("link", errno.EPERM), ("chmod", errno.EPERM), ("fsync", errno.EINVAL):
        monkeypatch.setattr(os, name, functools.partial(raise_error, code))
    for name in "desktop.ini", "Thumbs.db":
        (tmp_path / name).touch()
    expected = jm.sweep(powers, NUMBERS, store=tmp_path, chunk_size=4).to_xarray()
    max(tmp_path.glob("chunk*")).write_bytes(b"corrupt")
    assert jm.sweep(powers, NUMBERS, store=tmp_path).to_xarray().identical(expected)
    assert jm.load_sweep(tmp_path).to_xarray().identical(expected)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError), atomic_write(tmp_path / "_sweep.json", exclusive=True):
        pass
    assert contents(tmp_path) == before


def test_manifest_that_another_job_is_creating_is_not_replaced(tmp_path, monkeypatch):
    manifest = tmp_path / "_sweep.json"
    manifest.touch()
    finish_manifest = functools.partial(shutil.copy, FORMAT_1_STORE / manifest.name, manifest)
    monkeypatch.setattr(stores.time, "sleep", lambda seconds: finish_manifest())
    with pytest.raises(ValueError, match="other parameters"):
        jm.sweep(lambda x: x, [1.0], store=tmp_path)


def test_another_sweep_is_refused_and_changes_nothing(tmp_path):
    def scaled(table, constant):
        return lambda x: jax.jit(lambda x: x * constant)(x) + table

    table, x = np.zeros(5000), np.arange(6.0)
    jm.sweep(scaled(table, 2), x, store=tmp_path / "a")
    before = contents(tmp_path / "a")
    for function, params, message in [
        (scaled(table, 2), x[::-1], "other parameters"),
        (scaled(table, 2), x[:5], "other parameters"),
        (scaled(table, 3), x, "another computation"),
        (scaled(table + (np.arange(5000) == 2500), 2), x, "another computation"),
    ]:
        with pytest.raises(ValueError, match=message):
            jm.sweep(function, params, store=tmp_path / "a")
    with pytest.raises(ValueError, match="other files, such as a"):
        jm.sweep(scaled(table, 2), x, store=tmp_path)
    assert contents(tmp_path / "a") == before

    jm.sweep(scaled(table, 3), x, store=tmp_path / "b")
    shutil.copy(max((tmp_path / "b").glob("chunk*")), tmp_path / "a")
    with pytest.raises(ValueError, match="a file from another sweep"):
        jm.sweep(scaled(table, 2), x, store=tmp_path / "a")


def test_format_1_from_another_release_is_finished_only_by_the_same_function(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_release", lambda: "a later one")
    folder = shutil.copytree(FORMAT_1_STORE, tmp_path / "s")
    before = contents(folder)
    with pytest.raises(ValueError, match=r"another release.*load_sweep.*accept_unverified=True"):
        jm.sweep(powers, NUMBERS, store=folder)
    resume = functools.partial(jm.sweep, params=NUMBERS, store=folder, accept_unverified=True)
    with pytest.raises(ValueError, match="does not repeat"):
        resume(lambda p: powers(p | {"x": p["x"] + 1e-3}))
    assert contents(folder) == before
    found = resume(lambda p: powers(p | {"x": p["x"] * 1}))
    assert_allclose(found.to_xarray()["power"], [0.5, 1.5, 2.5] ** np.arange(5)[:, None])
    assert before.items() < contents(folder).items()

    manifest = json.loads(before["_sweep.json"][0]) | {"jaxmdp_sweep_format": 2}
    (folder / "_sweep.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="format 2"):
        jm.sweep(powers, NUMBERS, store=folder)
    with pytest.raises(ValueError, match="format 2"):
        jm.load_sweep(folder)


def test_store_of_another_release_is_refused_even_if_a_sample_agrees(tmp_path, monkeypatch):
    def clip(x):
        return jnp.minimum(x, 150)

    x = np.arange(1.0, 161)
    jm.sweep(clip, x, store=tmp_path, chunk_size=10)
    monkeypatch.setattr(stores, "_release", lambda: "a later one")
    # An equal digest is no proof either: it does not cover the implementation of a solve.
    for function in (lambda x: x), clip:
        with pytest.raises(ValueError, match="another release"):
            jm.sweep(function, x, store=tmp_path)
    assert_array_equal(jm.load_sweep(tmp_path).outputs["output"], x.clip(max=150))


def test_chunks_added_to_an_accepted_store_stay_unverified(tmp_path, monkeypatch):
    jm.sweep(powers, NUMBERS, store=tmp_path, chunk_size=4)
    max(tmp_path.glob("chunk*")).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(stores, "_release", lambda: "a later one")
        jm.sweep(powers, NUMBERS, store=tmp_path, accept_unverified=True)
    with pytest.raises(ValueError, match="another release"):
        jm.sweep(powers, NUMBERS, store=tmp_path)


def test_store_with_a_callback_is_resumed_only_if_accepted(tmp_path):
    def scale_on_host(x):
        return jax.pure_callback(lambda x: scale * np.asarray(x), x, x, vmap_method="expand_dims")

    run = functools.partial(jm.sweep, scale_on_host, [1.0, 2.0], store=tmp_path)
    scale = 2
    assert_array_equal(run().outputs, [2, 4])
    assert_array_equal(run(accept_unverified=True).outputs, [2, 4])
    scale = 3
    with pytest.raises(ValueError, match="calls pure_callback"):
        run()
    with pytest.raises(ValueError, match="does not repeat"):
        run(accept_unverified=True)


def test_external_code_is_found_in_primitives_and_schedules_but_not_in_logging():
    def find(function):
        return Computation(function, Members([1.0])).find_external_primitives()

    def learn_with_callback(x):
        def schedule(step):
            return jax.pure_callback(np.float32, jax.ShapeDtypeStruct((), np.float32), step)

        return jm.learn.q_learning(one_state(x), jax.random.key(0), 1, step_size=schedule).q

    primitive = jax.extend.core.Primitive("third_party")
    primitive.def_abstract_eval(lambda x: x)
    assert find(jax.jit(primitive.bind)) == ["third_party"]
    assert find(learn_with_callback) == ["pure_callback"]
    assert find(lambda x: jax.debug.callback(print, x) or jm.solve(one_state(x)).values) == []


def test_store_is_refused_after_a_random_number_setting_changes(tmp_path):
    def sample(seed):
        return jax.random.bits(jax.random.key(seed), (2,))

    def sample_with_setting(seed):
        with jax.threefry_partitionable(is_partitionable):
            return sample(seed)

    jm.sweep(sample, [0], store=tmp_path)
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match="partitionable=True"):
        jm.sweep(sample, [0], store=tmp_path)
    is_partitionable = False
    with pytest.raises(ValueError, match="another computation"):
        jm.sweep(sample_with_setting, [0], store=tmp_path, accept_unverified=True)


def test_load_sweep_reads_format_1_and_marks_missing_members(caplog):
    before, loaded = contents(FORMAT_1_STORE), jm.load_sweep(FORMAT_1_STORE)
    missing = np.arange(15) // 6 == 1
    expected = ([0.5, 1.5, 2.5] ** np.arange(5)[:, None]).ravel()
    assert_allclose(loaded.outputs["power"], np.where(missing, np.nan, expected))
    assert_array_equal(loaded.outputs["table"][:, 1, 1], np.where(missing, -1, np.arange(15) // 3))
    assert_array_equal([loaded.missing, loaded.failed], [missing, missing])
    assert_array_equal(loaded.to_xarray()["y"], [0, 1, np.nan, np.nan, 4])
    assert "6 of 15 members are missing" in caplog.text
    assert contents(FORMAT_1_STORE) == before


@pytest.mark.parametrize("params", [NUMBERS, {"x": [0.5, np.nan], "y": [2, 3]}])
def test_load_sweep_equals_the_sweep_even_without_the_manifest(tmp_path, params):
    with pytest.raises(FileNotFoundError, match="not a sweep store"):
        jm.load_sweep(tmp_path)
    expected = jm.sweep(powers, params, store=tmp_path, chunk_size=4)
    (tmp_path / "_sweep.json").unlink()
    loaded = jm.load_sweep(tmp_path)
    assert loaded.to_xarray().identical(expected.to_xarray())
    assert repr(loaded) == repr(expected)
    assert not (loaded.missing | expected.missing).any()


@pytest.mark.slow
def test_a_changed_solver_is_another_computation(tmp_path):
    def damped(share):
        class Damped(jm.Solver):
            def step(self, problem, backup, state):
                return backup.values + share * backup.residual, state

        return Damped()

    def steps(reward):
        mrp = jm.MRP([[0.5, 0.5]] * 2, jnp.array([0, reward]), 0.5)
        return jm.evaluate(mrp, solver=solver).steps

    solver = damped(0.5)
    slow = jm.sweep(steps, [1.0], store=tmp_path).outputs
    solver = damped(1.0)
    with pytest.raises(ValueError, match="another computation"):
        jm.sweep(steps, [1.0], store=tmp_path)
    assert jm.sweep(steps, [1.0]).outputs == 1 < slow


def test_it_runs_under_a_users_mesh_and_explains_a_swept_size():
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("x",))):
        keys = jm.grid(key=[jax.random.key(i) for i in range(3)])
        found = jm.sweep(lambda p: jax.random.bits(p["key"]), keys).outputs
    assert_array_equal(found, [jax.random.bits(jax.random.key(i)) for i in range(3)])
    with pytest.raises(TypeError, match="Loop over sizes"):
        jm.sweep(lambda size: jm.solve(jm.problems.forest(size)).values, [3, 4])
