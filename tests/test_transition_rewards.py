"""Samples and sensitivities use R(s, a, s'), not its mean."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp import learn
from jaxmdp.models.processes import unwrap
from tests.test_storages import uneven

KEYS = jax.random.split(jax.random.key(0), 64)
# State 0 moves to the absorbing state 1 or 2, evenly.
FORK = np.array([[[0, 0.5, 0.5]], [[0, 1, 0]], [[0, 0, 1]]])


def build_fork(first, second, discount=0.9, **options):
    rewards = np.zeros((3, 1, 3))
    rewards[0, 0, 1:] = first, second
    return jm.MDP(FORK, discount=discount, transition_rewards=rewards, **options)


@pytest.mark.slow
def test_sensitivity_includes_the_reward_of_each_transition():
    mdp, weights = build_fork(1, 0), [1, 0, 0]
    assert_allclose(jm.sensitivity(mdp, weights=weights).transitions[0, 0], [0.45, 1, 0])
    on_simplex = jm.sensitivity(mdp, weights=weights, simplex=True).transitions[0, 0]
    assert_allclose(on_simplex, [-0.05, 0.5, -0.5])


@pytest.mark.slow
def test_learner_samples_transition_rewards():
    mdp = build_fork(100, -100, minimize=True)
    learned = learn.td0(mdp, [0, 0, 0], KEYS, 1, step_size=1.0, initial=0)
    assert set(learned.values[:, 0].tolist()) == {-100, 100}
    assert not learned.diverged.any()


@pytest.mark.slow
@pytest.mark.usefixtures("never_stored")
@pytest.mark.parametrize("storage", ["function", "stacked matrix"])
def test_rollout_pays_the_reward_of_its_transition(rng, storage):
    if storage == "function":
        mdp = jm.MDP.from_function(lambda _, s, a, e: (0.5, e, 100 * e), 41, 3, 2, 0.9)
    else:
        matrix = scipy.sparse.csr_array(uneven(rng).matrix().toarray())
        rewards = scipy.sparse.csr_array(np.tile(100.0 * np.arange(41), (123, 1)))
        mdp = jm.MDP(matrix, discount=0.9, transition_rewards=rewards)
        mdp = jm.stack([mdp, jm.MDP(matrix, np.full((41, 3), 7), 0.9)])
    path = learn.rollout(mdp, np.zeros(41, int), KEYS[:, None], 1, initial=3)
    assert_array_equal(path.rewards[:, 0, 0], 100 * path.states[:, 0, 1])
    assert np.ptp(path.rewards[:, 0, 0]) > 0
    assert (path.rewards[:, 1:] == 7).all()


def test_function_stores_one_reward_per_row_if_events_share_it():
    def count_entries(step):
        return sum(x.size for x in jax.tree.leaves(jm.MDP.from_function(step, 3, 1, 2, 0.9)))

    shared = count_entries(lambda _, s, a, e: (0.5, e, s))
    assert count_entries(lambda _, s, a, e: (0.5, e, e)) == shared + 3


def test_changed_probabilities_do_not_keep_the_old_mean():
    mdp = build_fork(1, 0, substochastic=True)
    assert_allclose(unwrap(jax.tree.map(lambda x: x, mdp)).rewards[0, 0], 0.5)
    edited = jax.tree.map(lambda x: x / 2 if x is mdp.transitions else x, mdp)
    with pytest.raises(ValueError, match="state 0, action 0: the expected reward is not"):
        jm.solve(edited)
