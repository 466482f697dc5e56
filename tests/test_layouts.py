"""Lists that are laid out a second time for speed give what a dense reference gives."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp.models import layouts
from jaxmdp.models.processes import unwrap
from tests import reference
from tests.reference import assert_certified
from tests.sparse_models import Lists

STATES, ACTIONS = 45, 3


def random_lists(rng, next_states):
    """Probabilities in 1024ths, which float32 holds exactly."""
    length = next_states.shape[-1]
    counts = rng.multinomial(1024, np.full(length, 1 / length), (STATES, ACTIONS))
    return Lists.of(next_states, counts / 1024, rng.integers(-64, 64, (STATES, ACTIONS)) / 64)


def with_tails(rng, distinct=6):
    heads = rng.integers(0, STATES, (STATES, ACTIONS, distinct))
    return random_lists(rng, np.pad(heads, [(0, 0), (0, 0), (0, 20 - distinct)], "edge"))


def on_diagonals(rng):
    """Most rows name some state twice. Each can go both ways, so that there is one gain."""
    moves = rng.choice([-2, -1, 0, 1], (STATES, ACTIONS, 4))
    moves[..., :2] = -1, 1
    return random_lists(rng, (np.arange(STATES)[:, None, None] + moves).clip(0, STATES - 1))


@pytest.fixture(params=[(with_tails, layouts.Merged), (on_diagonals, layouts.Diagonals)])
def family(request, monkeypatch):
    monkeypatch.setattr(layouts, "_FEWEST", 0)
    make, layout = request.param
    example = make(np.random.default_rng(0)).mdp(0.5)
    assert isinstance(unwrap(example).transitions.layout, layout)
    return make


@pytest.mark.slow_except("family0-float32")
def test_broken_rows_that_are_not_used_change_nothing(family, rng, dtype):
    lists, mask = family(rng), np.arange(STATES)[:, None] % 4 != np.arange(ACTIONS)
    terminal = np.arange(STATES) == 20
    P, R = lists.dense(), np.where(mask, lists.rewards, -np.inf)
    lists.probs[~mask | terminal[:, None]] = np.nan
    solution = jm.solve(lists.mdp(0.99, mask=mask, terminal=terminal))
    assert solution.values.dtype == dtype
    assert_certified(solution, reference.optimal_values(P, R, 0.99, terminal))


@pytest.mark.core
@pytest.mark.slow_except("family1-gpu")
def test_a_batch_may_share_its_pattern(family, rng, mapping):
    first = family(rng)
    members = first, random_lists(rng, first.next_states)
    probs = np.stack([member.probs for member in members])
    mdp = jm.MDP(jm.Sparse(first.next_states, probs), first.rewards, 0.95)
    P = np.stack([member.dense() for member in members])
    exact = reference.optimal_values(P, np.stack([first.rewards] * 2), 0.95)
    assert_certified(jm.solve(mdp), exact)
    assert_array_equal(mdp.transitions.probs, probs)


@pytest.mark.slow
def test_derivatives_reach_every_entry_as_given(family, rng):
    lists = family(rng)

    def first_value(probs):
        return jm.solve(lists._replace(probs=probs).mdp(0.9)).values[0]

    P, R = lists.arrays()
    dense = jax.grad(lambda P: jm.solve(jm.MDP(P, R, 0.9)).values[0])(P)
    expected = np.take_along_axis(np.asarray(dense), lists.next_states, -1)
    assert_allclose(jax.grad(first_value)(lists.probs), expected, atol=1e-7)


@pytest.mark.slow
def test_other_criteria_and_policies(family, rng):
    lists = family(rng)
    (P, R), mdp = lists.arrays(), lists.mdp(0.9)
    for policy in rng.integers(0, ACTIONS, STATES), rng.dirichlet(np.ones(ACTIONS), STATES):
        assert_certified(jm.evaluate(mdp, policy), reference.policy_values(P, R, 0.9, policy))
    assert_certified(jm.solve(mdp, temperature=0.5), reference.soft_values(P, R, 0.9, 0.5)[0])
    dense = jm.MDP(P, R, 0.9)
    assert_allclose(jm.solve(mdp, horizon=70).values, jm.solve(dense, horizon=70).values, atol=1e-9)
    assert_allclose(jm.solve_average(mdp).gain, jm.solve_average(dense).gain, atol=1e-8)


@pytest.mark.slow
def test_one_list_that_differs_late_keeps_its_own_successor(rng):
    lists = with_tails(rng)
    lists.next_states[31, 2, 17] = (lists.next_states[31, 2, -1] + 1) % STATES
    lists.rewards[31, 2] = 5
    assert_certified(jm.solve(lists.mdp(0.9)), reference.optimal_values(*lists.arrays(), 0.9))


def test_a_negative_entry_cannot_hide_in_a_tail(rng):
    lists = with_tails(rng)
    lists.probs[3, 1, -2:] += [-0.5, 0.5]
    with pytest.raises(ValueError, match="negative"):
        lists.mdp(0.9)
