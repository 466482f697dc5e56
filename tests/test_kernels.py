"""The Triton kernels, on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose

import jaxmdp as jm
from jaxmdp.engine.target import map_as_on
from jaxmdp.kernels.launcher import find_launcher
from tests import models, reference, sparse_models
from tests.kernel_launchers import CrossCompiler, Interpreter
from tests.reference import assert_certified
from tests.test_bounds import awkward_models
from tests.test_horizon import assert_stages_certified

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("kernels", "no_fallback")]


@pytest.fixture
def kernels():
    with map_as_on("gpu", find_launcher() or Interpreter()):
        yield


def make_masked_model(rng, state_count, action_count=3, batch=(2,)):
    """Return costs with a mask, terminal states and NaN in unused rows, and the clean rewards."""
    P, costs = models.garnet(rng, state_count, action_count, min(state_count, 3), batch)
    mask = rng.random(costs.shape) < 0.7
    mask[..., -1] = True
    terminal = np.arange(state_count) % 5 == 4
    is_unused = (~mask | terminal[:, None])[..., None]
    options = {"mask": mask, "terminal": terminal, "minimize": True}
    return np.where(is_unused, np.nan, P), costs, options, (P, np.where(mask, -costs, -np.inf))


def test_members_that_mix_quickly_slowly_and_never(dtype, rng):
    (P, R), discounts = models.assorted(rng), np.array([0, 0.99, 0.9999])[:, None]
    solution = jm.solve(jm.MDP(P, R, discounts))
    expected = reference.optimal_values(P, R, discounts)
    assert_certified(solution, expected)
    policy_values = reference.policy_values(P, R, discounts, solution.policy)
    assert np.all(reference.distance(policy_values, expected) <= 2 * solution.error_bound)


@settings(max_examples=6)
@given(model=awkward_models())
def test_generated_models(dtype, model):
    P, R, discount, terminal = model
    solution = jm.solve(jm.MDP(P, R, discount, terminal=terminal))
    assert_certified(solution, reference.optimal_values(*model))


def test_undiscounted_occupancy(rng):
    (P, R), actions = models.garnet(rng, 9, 2, 9, (2,)), rng.integers(2, size=9)
    terminal, initial = np.arange(9) == 8, np.full(9, 1 / 9)
    visits = jm.occupancy(jm.MDP(P, R, 1, terminal=terminal), actions, initial)
    chain = P[:, np.arange(8), actions[:8], :8]
    expected = np.linalg.inv(np.eye(8) - chain).sum(1) / 9
    assert_allclose(visits.sum(-1)[:, :8], expected, rtol=1e-12)


@pytest.mark.parametrize("state_count", [1, 7, 30, 128])
def test_masks_terminal_states_and_padding(dtype, rng, state_count):
    P, costs, options, clean = make_masked_model(rng, state_count, batch=(1,))
    solution = jm.solve(jm.MDP(P, costs, 0.99, **options))
    assert_certified(solution, -reference.optimal_values(*clean, 0.99, options["terminal"]))


def test_substochastic_rows_and_initial_values(dtype, rng):
    P, R = models.garnet(rng, 12, 2, 3, (2,))
    P = (P * rng.uniform(0.99, 0.999, (2, 12, 2, 1))).astype(dtype)
    solution = jm.solve(jm.MDP(P, R, 0.9999, substochastic=True), init=rng.normal(size=12))
    assert_certified(solution, reference.optimal_values(P, R, 0.9999))


def test_soft_values(dtype, rng):
    P, costs, options, clean = make_masked_model(rng, 13)
    solution = jm.solve(jm.MDP(P, costs, 0.999, **options), temperature=0.3)
    values, _ = reference.soft_values(*clean, 0.999, 0.3, options["terminal"])
    assert_certified(solution, -values)


def test_evaluation_of_policies_that_share_a_sparse_model(dtype, rng):
    lists, policies = sparse_models.queue(rng, 40, 3), rng.dirichlet(np.ones(3), (2, 40))
    expected = reference.policy_values(*lists.arrays(), 0.999, policies)
    assert_certified(jm.evaluate(lists.mdp(0.999), policies), expected)


@pytest.mark.parametrize(
    ("dtype", "temperature", "state_count", "action_count"),
    [
        ("float32", None, 13, 3),
        ("float64", 0.5, 13, 3),
        ("float64", None, 40, 5),
        ("float32", 0.5, 40, 5),
    ],
    indirect=["dtype"],
)
def test_horizon(dtype, rng, temperature, state_count, action_count):
    P, costs, options, (clean_P, R) = make_masked_model(rng, state_count, action_count)
    is_live, final = ~options["terminal"], rng.normal(size=state_count)
    mdp = jm.MDP(P, costs, 0.95, **options)
    solution = jm.solve(mdp, horizon=4, terminal_values=final, temperature=temperature)
    # A terminal state has one free action, so it earns no entropy.
    free_action = np.where(np.arange(action_count) == 0, 0, -np.inf)
    stage = clean_P * is_live[:, None, None], np.where(is_live[:, None], R, free_action)
    expected = reference.backward_induction([stage] * 4, 0.95, -final * is_live, temperature)
    assert_stages_certified(solution, -expected)


def test_first_stage_of_a_policy(rng):
    (P, R), actions = models.assorted(rng), rng.integers(4, size=16)
    solution = jm.evaluate(jm.MDP(P, R, 1), actions, horizon=5, first_stage_only=True)
    stage = P[:, np.arange(16), actions, None], R[:, np.arange(16), actions, None]
    assert_certified(solution, reference.backward_induction([stage] * 5, 1, np.zeros(16))[0])


@pytest.mark.parametrize(
    ("dtype", "storage"), [("float32", "dense"), ("float64", "sparse")], indirect=["dtype"]
)
def test_derivatives_in_both_modes(dtype, rng, storage):
    lists = sparse_models.queue(rng, 36, 2)
    (P, R), direction = lists.arrays(), rng.normal(size=(36, 2)).astype(dtype)

    def compute_first_value(R):
        transitions = P if storage == "dense" else jm.Sparse(lists.next_states, lists.probs)
        solution = jm.solve(jm.MDP(transitions, R, 0.99))
        return solution.values[0], solution.policy

    gradient, policy = jax.grad(compute_first_value, has_aux=True)(R.astype(dtype))
    _, change, _ = jax.jvp(compute_first_value, (R.astype(dtype),), (direction,), has_aux=True)
    visits = np.linalg.inv(np.eye(36) - 0.99 * P[np.arange(36), policy])[0]
    expected, tolerance = visits[:, None] * np.eye(2)[policy], 3000 * np.finfo(dtype).eps
    assert_allclose(gradient, expected, atol=tolerance * expected.max())
    assert_allclose(change, (expected * direction).sum(), atol=tolerance * expected.max())


def test_nested_vmap_under_jit_and_a_sweep(rng):
    (P, R), discounts = models.garnet(rng, 5, 2, 2, (2,)), np.array([0.5, 0.9, 0.99])
    expected = reference.optimal_values(P, R, discounts[:, None]).astype(float)

    def solve(P, R, scale):
        return jm.solve(jm.MDP(P, scale * R, discounts)).values

    nested = jax.vmap(jax.vmap(solve, (0, 0, None)), (None, None, 0))
    values = jax.jit(nested)(P, R, jnp.array([1.0, 2.0]))
    assert_allclose(values, np.stack([expected, 2 * expected]).swapaxes(1, 2), rtol=2e-9)
    swept = jm.sweep(lambda p: solve(P[0], R[0], p["scale"]), jm.grid(scale=[1.0, 2.0]))
    assert_allclose(swept.outputs, values[:, 0], rtol=2e-9)


def compile_kernels():
    """Lower programs that use every branch of every kernel, for an H100."""
    jax.config.update("jax_enable_x64", True)

    def compute_loss(P, R):
        mdp = jm.MDP(P, R, 0.9, terminal=jnp.arange(R.shape[-2]) == 0)
        options = {"temperature": 1.0} if P.dtype == jnp.float64 else {}
        stages = jm.solve(mdp, horizon=3, **options)
        return jm.solve(mdp, **options).values.sum() + stages.values.sum()

    for state_count, action_count, dtype in (16, 4, jnp.float32), (90, 2, jnp.float64):
        R = jax.ShapeDtypeStruct((2, state_count, action_count), dtype)
        P = jax.ShapeDtypeStruct((*R.shape, state_count), dtype)
        with map_as_on("gpu", CrossCompiler(compute_capability=90)):
            traced = jax.jit(jax.value_and_grad(compute_loss, 1)).trace(P, R)
        traced.lower(lowering_platforms=("cuda",))


def test_kernels_compile_to_ptx(tmp_path):
    # Triton reads its mode when it is imported, so compiling needs another process.
    environment = os.environ | {"TRITON_INTERPRET": "0", "JAX_TRITON_DUMP_DIR": str(tmp_path)}
    script = "from tests.test_kernels import compile_kernels; compile_kernels()"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    programs = {path: path.read_text() for path in tmp_path.glob("*/*.ptx")}
    names = sorted(path.stem for path in programs)
    assert names == sorted(2 * ["solve_discounted", "solve_linear", "solve_stages"])
    for path, ptx in programs.items():
        assert ("mma" in ptx) == (path.stem != "solve_stages")
