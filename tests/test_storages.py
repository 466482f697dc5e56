"""Every storage gives the answers of the dense model with the same numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from tests import reference, sparse_models
from tests.reference import assert_certified

STATES, ACTIONS, EVENTS = 41, 3, 4
STORAGES = ["lists", "scipy", "function"]


def look_up(tables, state, action, event):
    next_states, probs, rewards = tables
    return probs[state, action, event], next_states[state, action, event], rewards[state, action]


def as_lists(lists, discount, **options):
    return lists.mdp(discount, **options)


def as_function(lists, discount, **options):
    return jm.MDP.from_function(look_up, *lists.probs.shape, discount, lists, **options)


def as_scipy(lists, discount, **options):
    return jm.MDP(lists.matrix(), lists.rewards, discount, **options)


def uneven(rng):
    """Two successors a row, but for a few rows that reach every state."""
    short = sparse_models.garnet(rng, STATES, ACTIONS, 2).dense()
    short[[3, 3, 17], [0, 2, 1]] = rng.dirichlet(np.ones(STATES), 3)
    rewards = rng.random((STATES, ACTIONS))
    rewards[[3, 17], [2, 1]] += 1
    return sparse_models.Lists.of(np.arange(STATES), short, rewards)


@pytest.fixture(params=STORAGES)
def stored(request, rng, dtype):
    """A way to build a model, and the lists to build it from."""
    if request.param == "scipy":
        return as_scipy, uneven(rng)
    lists = sparse_models.garnet(rng, STATES, ACTIONS, EVENTS)
    if request.param == "lists":
        return as_lists, lists
    request.getfixturevalue("never_stored")
    # A function's numbers are those that it returns.
    return as_function, lists._replace(
        probs=lists.probs.astype(dtype), rewards=lists.rewards.astype(dtype)
    )


only_float64 = pytest.mark.parametrize("dtype", ["float64"], indirect=True)


def parametrize_pairwise(name, values, indirect=False):
    """Cover every pair among storage, dtype and parameter `name`, in half of the full product."""
    cases = [
        (storage, ["float64", "float32"][(i + j) % 2], value)
        for i, storage in enumerate(STORAGES)
        for j, value in enumerate(values)
    ]
    names = ["stored", "dtype", name]
    return pytest.mark.parametrize(names, cases, indirect=names if indirect else names[:2])


@pytest.mark.slow_except(
    "lists-Krylov-float64", "scipy-GaussSeidel-float64", "function-PrioritizedSweeping-float64"
)
@only_float64
@pytest.mark.parametrize(
    "solver",
    [
        jm.ValueIteration(),
        jm.QIteration(),
        jm.GaussSeidel(),
        jm.PrioritizedSweeping(),
        jm.ModifiedPolicyIteration(),
        jm.PolicyIteration(),
        jm.Krylov(),
    ],
    ids=lambda solver: type(solver).__name__,
)
def test_every_solver(stored, solver):
    build, lists = stored
    exact = reference.optimal_values(lists.dense(), lists.rewards, 0.99)
    assert_certified(jm.solve(build(lists, 0.99), solver), exact)


@pytest.mark.slow
@pytest.mark.core
@parametrize_pairwise("mapping", ["cpu", "gpu"], indirect=True)
def test_costs_masks_terminal_states_and_a_batch_of_discounts(stored, mapping, rng):
    build, lists = stored
    mask, terminal = rng.random((STATES, ACTIONS)) < 0.6, np.zeros((3, STATES), bool)
    mask[:, 2], terminal[0, ::7] = True, True
    discounts = np.array([0.99, 0.5, 0.9999])
    solution = jm.solve(build(lists, discounts, mask=mask, terminal=terminal, minimize=True))
    rewards = np.where(mask, -lists.rewards, -np.inf)
    assert_certified(
        solution, -reference.optimal_values(lists.dense(), rewards, discounts, terminal)
    )


@parametrize_pairwise("stochastic", [False, True])
@pytest.mark.slow
def test_evaluation(stored, rng, stochastic):
    build, lists = stored
    policy = rng.dirichlet(np.ones(ACTIONS), STATES) if stochastic else rng.integers(3, size=STATES)
    exact = reference.policy_values(lists.dense(), lists.rewards, 0.9999, policy)
    assert_certified(jm.evaluate(build(lists, 0.9999), policy), exact)


@only_float64
@pytest.mark.slow
def test_operators(stored, rng):
    build, lists = stored
    terminal, v = np.arange(STATES) == 17, rng.random((2, STATES))
    ours, dense = (
        build(lists, 0.9, terminal=terminal),
        jm.MDP(lists.dense(), lists.rewards, 0.9, terminal=terminal),
    )
    assert_allclose(jm.q_values(ours, v), jm.q_values(dense, v), rtol=1e-13)
    policy = rng.dirichlet(np.ones(ACTIONS), STATES)
    induced = jm.induced_mrp(ours, policy)
    assert_certified(
        jm.evaluate(induced),
        reference.policy_values(lists.dense(), lists.rewards, 0.9, policy, terminal),
    )
    shown = jm.MRP(induced.transitions, induced.rewards, 0.9)
    assert_allclose(jm.bellman_optimality(ours, v), jm.bellman_optimality(dense, v), rtol=1e-13)
    assert_allclose(jm.evaluate(shown).values, jm.evaluate(induced).values, rtol=1e-8, atol=1e-8)


@pytest.mark.slow
def test_derivatives_in_rewards_discount_and_policy(stored, rng, dtype):
    build, lists = stored
    policy = rng.dirichlet(np.ones(ACTIONS), STATES)

    def loss(build, rewards, discount, policy):
        mdp = build(rewards, discount)
        return jm.solve(mdp).values[0] + jm.evaluate(mdp, policy).values[3]

    def ours(rewards, discount):
        if build is as_scipy:
            return jm.MDP(lists.matrix(), rewards, discount)
        return build(lists._replace(rewards=rewards), discount)

    found, expected = (
        jax.grad(functools.partial(loss, way), (0, 1, 2))(lists.rewards, 0.95, policy)
        for way in (ours, functools.partial(jm.MDP, lists.dense()))
    )
    for actual, desired in zip(found, expected, strict=True):
        assert_allclose(actual, desired, atol=1000 * np.finfo(dtype).eps * np.abs(desired).max())


@pytest.mark.parametrize("way", ["lists", "stored function", "computed function"])
@pytest.mark.slow
def test_derivatives_in_probabilities_to_second_order(request, rng, way):
    if way == "computed function":
        request.getfixturevalue("never_stored")
    lists = sparse_models.garnet(rng, STATES, ACTIONS, EVENTS)
    build = as_lists if way == "lists" else as_function
    spread = np.eye(STATES)[lists.next_states]

    def ours(probs):
        return jm.solve(build(lists._replace(probs=probs), 0.9)).values[0]

    def dense(probs):
        # A function's rewards are paid on its events, so they move with the probabilities.
        rewards = lists.rewards * (1 if way == "lists" else probs.sum(-1))
        return jm.solve(jm.MDP(jnp.einsum("sak,sakt->sat", probs, spread), rewards, 0.9)).values[0]

    direction = rng.normal(size=lists.probs.shape)
    found, expected = (
        jax.jit(lambda p, f=f: jax.jvp(jax.grad(f), (p,), (direction,)))(lists.probs)
        for f in (ours, dense)
    )
    assert_allclose(found, expected, atol=1e-7)


@pytest.mark.slow
def test_batch_that_shares_a_pattern_or_does_not(rng, mapping):
    members = [sparse_models.garnet(rng, STATES, ACTIONS, EVENTS) for _ in range(3)]
    next_states, probs, rewards = map(np.stack, zip(*members, strict=True))
    for pattern in next_states, next_states[0]:
        P = np.einsum("...k,...kt->...t", probs, np.eye(STATES)[pattern])
        mdp = jm.MDP(jm.Sparse(pattern, probs), rewards, 0.99)
        assert mdp.transitions.next_states.shape == pattern.shape
        assert_certified(jm.solve(mdp), reference.optimal_values(P, rewards, 0.99))


@pytest.mark.slow
def test_vmap_over_parameters_with_one_invalid_member(rng, never_stored):
    lists = sparse_models.garnet(rng, STATES, ACTIONS, EVENTS)

    def solve(scale):
        # The function may close over a traced value too.
        def step(tables, *indices):
            prob, next_state, reward = look_up(tables, *indices)
            return prob * jnp.sign(scale), next_state, reward * scale

        return jm.solve(jm.MDP.from_function(step, STATES, ACTIONS, EVENTS, 0.9, lists))

    solution = jax.vmap(solve)(jnp.array([1.0, -1.0, 3.0]))
    exact = reference.optimal_values(lists.dense(), lists.rewards, 0.9).astype(float)
    assert_allclose(solution.values, np.outer([1, np.nan, 3], exact), rtol=1e-8)
    assert_array_equal(solution.status, [0, jm.Status.INVALID_INPUT, 0])


@pytest.mark.slow
def test_rewards_on_transitions(dtype, rng):
    lists = uneven(rng)
    paid = rng.random(lists.probs.shape)
    exact = reference.optimal_values(
        lists.probs, (lists.probs * paid.astype(np.longdouble)).sum(-1), 0.99
    )
    matrices = lists.matrix(), scipy.sparse.coo_matrix(paid.reshape(-1, STATES))
    for transitions, rewards in (jm.Sparse(*lists[:2]), paid), matrices:
        assert_certified(
            jm.solve(jm.MDP(transitions, discount=0.99, transition_rewards=rewards)), exact
        )


@pytest.mark.parametrize("way", ["lists", "function"])
def test_lowers_for_cuda_without_the_host(request, rng, way):
    request.getfixturevalue("never_stored")
    lists, build = sparse_models.queue(rng, 100, 2), as_lists if way == "lists" else as_function
    gradient = jax.grad(lambda p: jm.solve(build(lists._replace(probs=p), 0.9)).values[0])
    text = jax.export.export(jax.jit(gradient), platforms=["cuda"])(lists.probs).mlir_module()
    assert "stablehlo.while" in text
    assert "callback" not in text


@pytest.mark.slow
def test_new_parameters_compile_nothing(rng, never_stored, caplog):
    jm.solve(as_function(sparse_models.garnet(rng, STATES, ACTIONS, EVENTS), 0.9))
    with jax.log_compiles():
        jm.solve(as_function(sparse_models.garnet(rng, STATES, ACTIONS, EVENTS), 0.8))
    assert "Compiling" not in caplog.text


@pytest.mark.slow
@parametrize_pairwise("criterion", ["total", "horizon", "soft", "average", "visits"])
def test_every_criterion(stored, rng, dtype, criterion):
    build, lists = stored
    terminal, policy = np.arange(STATES) % 9 == 0, rng.dirichlet(np.ones(ACTIONS), STATES)
    P, R = lists.dense().astype(lists.probs.dtype), -lists.rewards
    lists, close = lists._replace(rewards=R), 1000 * np.finfo(dtype).eps
    chain = (policy[..., None] * P).sum(-2)
    if criterion == "total":
        exact = reference.backward_induction(
            [(np.where(terminal[:, None, None], 0, P), R * ~terminal[:, None])] * 999,
            1,
            R[:, 0] * 0,
        )
        assert_certified(jm.solve(build(lists, 1, terminal=terminal)), exact[0])
    elif criterion == "horizon":
        solution = jm.solve(build(lists, 1), horizon=300, first_stage_only=True)
        assert_certified(solution, reference.backward_induction([(P, R)] * 300, 1, 0 * R[:, 0])[0])
    elif criterion == "soft":
        solution = jm.solve(build(lists, 0.999), temperature=0.1)
        assert_certified(solution, reference.soft_values(P, R, 0.999, 0.1)[0])
    elif criterion == "average":
        solution = jm.solve_average(build(lists, 1))
        values = reference.backward_induction([(P, R)] * 300, 1, 0 * R[:, 0])
        assert reference.distance(solution.gain, values[0] - values[1]) <= solution.error_bound
    else:
        mdp = build(lists, 0.9)
        law = reference.long_run_law(chain)[0]
        assert_allclose(jm.stationary_distribution(mdp, policy), law, atol=close)
        visits = np.linalg.solve(np.eye(STATES) - 0.9 * chain.T, law)[:, None] * policy
        assert_allclose(jm.occupancy(mdp, policy, law), visits, atol=close)
        assert_allclose(jm.occupancy(mdp, policy, law, horizon=400).sum(0), visits, atol=close)
