"""Small classics whose states lie along a line."""

import numpy as np
from jax.typing import ArrayLike

from jaxmdp.core.inputs import check_count
from jaxmdp.models.processes import Data
from jaxmdp.problems.tables import Tables, library, problem, rest_of, stack


def _line(name: str, count: int) -> np.ndarray:
    check_count(name, count)
    if count < 2:
        raise ValueError(f"{name} must be at least 2, not {count}")
    return np.arange(count)


@problem
def chain(
    num_states: int = 5,
    discount: Data = 0.99,
    *,
    slip: ArrayLike = 0.2,
    small_reward: ArrayLike = 2.0,
    large_reward: ArrayLike = 10.0,
) -> Tables:
    """The chain of Strens (2000). With the chance `slip`, each action has the other's effect.

    Action 0 moves forward, and pays `large_reward` for staying in the last state. Action 1 returns
    to the first state and pays `small_reward`.
    """
    states = _line("num_states", num_states)
    next_states = stack(np.minimum(states + 1, states[-1]), 0)[:, None]
    forward = stack(1 - slip, slip)
    probs = stack(forward, 1 - forward)
    paid = stack(large_reward * (states == states[-1]), small_reward)[:, None]
    return Tables(next_states, probs, (probs * paid).sum(-1), discount)


@problem
def riverswim(
    num_states: int = 6,
    discount: Data = 0.95,
    *,
    advance: ArrayLike = 0.3,
    retreat: ArrayLike = 0.1,
    small_reward: ArrayLike = 5.0,
    large_reward: ArrayLike = 10_000.0,
) -> Tables:
    """RiverSwim, of Strehl and Littman (2008).

    Action 0 drifts downstream, and pays `small_reward` at the bank. Action 1 swims upstream: it
    gains a state with the chance `advance`, and loses one with `retreat`. In the last state, a gain
    pays `large_reward`, and anything else loses a state.
    """
    states, xp = _line("num_states", num_states), library(advance, retreat)
    last = states == states[-1]
    next_states = (states[:, None, None] + np.array([-1, 0, 1])).clip(0, states[-1])
    back = xp.where(last, 1 - advance, retreat)
    upstream = stack(back, xp.where(last, 0, rest_of(advance + retreat)), advance)
    probs = xp.swapaxes(stack(np.array([1.0, 0, 0]), upstream), 1, 2)
    rewards = stack(small_reward * (states == 0), large_reward * advance * last)
    return Tables(next_states, probs, rewards, discount)


@problem
def forest(
    num_states: int = 3,
    discount: Data = 0.9,
    *,
    fire: ArrayLike = 0.1,
    wait_reward: ArrayLike = 4.0,
    cut_reward: ArrayLike = 2.0,
) -> Tables:
    """The forest of the MDP toolbox, by Chadès and others (2014). A state is the trees' age.

    Action 0 waits, at the risk of a `fire`. Action 1 cuts, and pays 1 unless the trees are new. At
    the greatest age they pay `wait_reward` and `cut_reward` instead.
    """
    ages = _line("num_states", num_states)
    oldest, xp = ages == ages[-1], library(cut_reward)
    next_states = stack(0, np.minimum(ages + 1, ages[-1]))[:, None]
    felled = stack(fire, 1.0)
    rewards = stack(wait_reward * oldest, xp.where(oldest, cut_reward, 1.0 * (ages > 0)))
    return Tables(next_states, stack(felled, 1 - felled), rewards, discount)


@problem
def gambler(goal: int = 100, discount: Data = 1.0, *, heads: ArrayLike = 0.4) -> Tables:
    """The gambler of Sutton and Barto (2018), Example 4.3.

    A state is the capital, and an action the stake, from 1 up. Reaching `goal` pays 1, so with a
    discount of 1 a value is the chance of getting there.
    """
    capital, stakes = np.arange(len(_line("goal", goal)) + 1)[:, None], np.arange(goal // 2 + 1)
    next_states = stack(capital + stakes, capital - stakes).clip(0, goal)
    mask = (stakes > 0) & (stakes <= np.minimum(capital, goal - capital))
    rewards = heads * (capital + stakes == goal)
    return Tables(next_states, stack(heads, 1 - heads), rewards, discount, mask, ~mask.any(-1))
