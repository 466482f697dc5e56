"""The accelerator's strategy without kernels: proposers, their certificate, and the fallback."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp.core.lockstep import any_in_batch
from jaxmdp.engine import accelerator, mapping
from jaxmdp.engine.target import Target, map_as_on
from jaxmdp.kernels import launcher
from jaxmdp.proposers.base import Proposal
from tests import models, reference, sparse_models
from tests.kernel_launchers import GarbageLauncher
from tests.reference import assert_certified
from tests.test_horizon import assert_stages_certified

pytestmark = pytest.mark.usefixtures("accelerator_mapping")


@pytest.fixture
def accelerator_mapping():
    with map_as_on("gpu"):
        yield


def test_any_in_batch_reduces_over_every_mapped_axis():
    reduce = jax.vmap(jax.vmap(any_in_batch))
    assert reduce(jnp.arange(6).reshape(2, 3) == 4).all()
    assert not reduce(jnp.zeros((2, 3), bool)).any()


@pytest.mark.usefixtures("no_fallback")
def test_small_members_need_no_fallback(dtype, rng):
    P, R = models.assorted(rng)
    terminal = np.arange(16) == np.array([3, -1, -1, 7, -1, -1])[:, None]
    discounts = np.array([0, 0.9, 0.9999])[:, None]
    solution = jm.solve(jm.MDP(P, R, discounts, terminal=terminal))
    assert_certified(solution, reference.optimal_values(P, R, discounts, terminal))


@pytest.mark.slow
@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("family", ["full rows", "dense garnet", "dense queue", "shared"])
def test_large_dense_members_need_no_fallback(dtype, rng, family):
    P, R = {
        "full rows": lambda: models.full_rows(rng, 150, 3, (2,)),
        "dense garnet": lambda: models.garnet(rng, 150, 3, 2, (2,)),
        "dense queue": lambda: models.queue(rng, 150, 3, (2,)),
        "shared": lambda: (models.garnet(rng, 150, 3, 4)[0], rng.random((16, 150, 3))),
    }[family]()
    assert_certified(jm.solve(jm.MDP(P, R, 0.999)), reference.optimal_values(P, R, 0.999))


@pytest.mark.slow
@pytest.mark.usefixtures("no_fallback")
def test_large_sparse_member_needs_no_fallback(dtype, rng):
    lists = sparse_models.garnet(rng, 3000, 4, 3)
    expected = reference.sparse_optimal_values(lists.matrix(), lists.rewards, 0.99)
    assert_certified(jm.solve(lists.mdp(0.99), init=rng.normal(size=3000)), expected)


@pytest.mark.slow
def test_sweeps_leave_a_slowly_mixing_chain_to_the_solver(rng):
    lists = sparse_models.queue(rng, 400, 2).shuffled(rng)
    solve = jax.jit(lambda lists: jm.solve(lists.mdp(0.9999)))
    expected = reference.sparse_optimal_values(lists.matrix(), lists.rewards, 0.9999)
    assert_certified(solve(lists), expected)


@dataclasses.dataclass(frozen=True)
class GarbageProposer:
    """Claims convergence for values that are zero, wrong, huge or not finite, by member."""

    description = "garbage"

    def estimate_scratch(self, model):
        return 1

    def propose_values(self, problem, target):
        scales = jnp.array([0, 1, 1e30, 1e300, jnp.inf, jnp.nan])
        scale = scales[jnp.round(1000 * problem.gap).astype(jnp.int32) % 6]
        values = scale * jnp.cos(jnp.arange(len(problem.rewards), dtype=jnp.float64))
        return Proposal(values, jnp.int32(1), jnp.array(True))


@pytest.mark.slow_except("float32-eager")
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_garbage_proposals_give_correct_answers(monkeypatch, dtype, rng, transform):
    # Several groups of uncertified members.
    monkeypatch.setattr(accelerator, "_MIN_FINISHING_WORK", 0)
    (P, R), discounts = models.assorted(rng), 1 - np.arange(1, 7)[:, None] / 1000
    with map_as_on("gpu", proposer=GarbageProposer()):
        solution = transform(lambda: jm.solve(jm.MDP(P, R, discounts)))()
    assert_certified(solution, reference.optimal_values(P, R, discounts))


@pytest.mark.parametrize("value", [1.0, np.inf, np.nan])
@pytest.mark.slow_except("1.0")
def test_garbage_kernels_give_correct_horizons_and_gradients(rng, value):
    P, R = models.assorted(rng)
    with map_as_on("gpu", GarbageLauncher(value=value)):
        stages = jm.solve(jm.MDP(P, R, 0.9), horizon=7)
        gradient = jax.grad(lambda R: jm.solve(jm.MDP(P, R, 0.9)).values[:, 0].sum())(R)
    assert_stages_certified(stages, reference.backward_induction([(P, R)] * 7, 0.9, np.zeros(16)))
    first_values = reference.optimal_values(P, R, 0.9)[:, 0].astype(float)
    assert_allclose((gradient * R).sum((1, 2)), first_values, rtol=1e-12)


def test_huge_garbage_in_late_stages_does_not_loosen_the_default_tolerance(rng):
    P, R = models.full_rows(rng, 16, 4)
    with map_as_on("gpu", GarbageLauncher(value=1e3)):
        solution = jm.solve(jm.MDP(P, R, 1e-10), horizon=7, first_stage_only=True)
    expected = reference.backward_induction([(P, R)] * 7, 1e-10, np.zeros(16))
    assert_certified(solution, expected[0])


@dataclasses.dataclass(frozen=True)
class FailingLauncher(launcher.Launcher):
    def launch(self, kernel, output_types, operands):
        raise RuntimeError("no compiler")


def test_a_kernel_failure_warns_once_and_is_solved_without_kernels(monkeypatch, rng):
    monkeypatch.setattr(launcher, "_has_warned", False)
    P, R = models.assorted(rng)
    mdp, expected = jm.MDP(P, R, 0.9), reference.optimal_values(P, R, 0.9)
    with map_as_on("gpu", FailingLauncher()):
        with pytest.warns(RuntimeWarning, match="solve_discounted failed.*no compiler"):
            assert_certified(jm.solve(mdp), expected)
        assert_certified(jm.solve(mdp), expected)
        assert "stablehlo.while" in jax.jit(lambda: jm.solve(mdp)).lower().as_text()


def test_small_and_sequential_eager_tasks_prefer_the_host(monkeypatch, rng):
    decisions = []

    def record_decision(task, device, sharding, forced):
        targets = Target("gpu"), Target("gpu", GarbageLauncher())
        decisions.append([mapping.prefers_host(task, target) for target in targets])
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), task.result_shapes())

    monkeypatch.setattr(mapping, "run_task", record_decision)
    small, large = (jm.MDP(*models.full_rows(rng, states, 4), 0.9) for states in (16, 300))
    jm.solve(small)
    jm.solve(small, horizon=10**6, first_stage_only=True)
    jm.solve(large)
    jm.solve(large, jm.GaussSeidel())
    jm.solve(jm.MDP(small.transitions, small.rewards, np.full(1000, 0.9)), jm.GaussSeidel())
    assert decisions == [[True, False], [True, True], [False, False], [True, True], [False, False]]


def test_a_task_on_the_host_returns_to_its_device(monkeypatch, rng):
    host, device = jax.devices("cpu")[:2]

    def run_on_host(task, _, sharding, forced):
        return mapping.run_on_host(task, host, sharding)

    monkeypatch.setattr(mapping, "run_task", run_on_host)
    P, R = models.assorted(rng)
    solution = jm.solve(jm.MDP(*jax.device_put((P, R), device), 0.9))
    assert solution.values.devices() == {device}
    assert_certified(solution, reference.optimal_values(P, R, 0.9))


def lower_for_cuda(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def lower_attempt(monkeypatch, call, P_shape, R_shape):
    """Lower a solve without the fallback, and without the validation of its model."""
    monkeypatch.setattr(accelerator, "_finish_batch", lambda task, strategy, results, _: results)
    mdp = jm.MDP(np.full(P_shape, 1 / P_shape[-1], np.float32), np.zeros(R_shape, np.float32), 0.9)
    return lower_for_cuda(lambda: call(mdp).values)


def find_results(program, operation, shape):
    """List the dtype of each result of this shape that an operation produces."""
    dimensions = "x".join(map(str, shape))
    return re.findall(rf"stablehlo\.{operation} .*tensor<{dimensions}x(\w+)>$", program, re.M)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    ("call", "loop_count"),
    [
        # The rounds of refinement, and one loop for each phase.
        (jm.solve, 3),
        (lambda mdp: jm.solve(mdp, temperature=1.0), 3),
        (lambda mdp: jm.evaluate(mdp, jnp.full((7, 3), 1 / 3)), 2),
        (lambda mdp: jm.solve(mdp, horizon=11), 1),
    ],
    ids=["optimal", "soft", "evaluate", "horizon"],
)
def test_cuda_program_has_few_loops_and_no_float64_product(monkeypatch, call, loop_count):
    program = lower_attempt(monkeypatch, call, (5, 7, 3, 7), (5, 7, 3))
    assert program.count("stablehlo.while") == loop_count
    # XLA fuses a conversion into a reduction, but stores one that a product or a loop reads.
    assert not re.search(r"stablehlo\.(dot_general|while).*5x(7x3|21)x7xf64", program)


@pytest.mark.usefixtures("float32")
def test_cuda_horizon_selects_over_its_result_only_after_the_loop(monkeypatch):
    program = lower_attempt(monkeypatch, lambda m: jm.solve(m, horizon=11), (5, 7, 3, 7), (5, 7, 3))
    assert len(find_results(program, "select", (5, 12, 7))) == 1
    assert not find_results(program, "select", (5, 11, 7))
    assert not find_results(program, "select", (11, 5, 7))


@pytest.mark.usefixtures("float32")
def test_cuda_backup_of_shared_transitions_is_one_matrix_product(monkeypatch):
    program = lower_attempt(monkeypatch, jm.solve, (130, 3, 130), (17, 130, 3))
    products = re.findall(r"stablehlo\.dot_general.*: \(tensor<(\w+)>, tensor<(\w+)>\)", program)
    assert_array_equal(products, [("390x130xf32", "17x130xf32"), ("390x130xf64", "17x130xf64")])
    assert "17x130x3x130" not in program
