"""Models from Gymnasium environments."""

import operator
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmdp.interop.entries import build_from_outcomes, pair_sums
from jaxmdp.models.distributions import ROW_TOLERANCE
from jaxmdp.models.processes import MDP, Data

# Gymnasium classes whose `step` forwards one action and returns its reward and `terminated` flag.
_TRANSPARENT_WRAPPERS = {
    "ArrayConversion",
    "Autoreset",
    "FrameStackObservation",
    "HumanRendering",
    "ObservationWrapper",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeAwareObservation",
    "TimeLimit",
    "Wrapper",
}


def from_gymnasium(env: Any, discount: Data) -> MDP:
    """The model of an environment that lists its transitions in `P`, as the toy-text ones do.

    States and actions keep their indices in `P`. A transition marked `terminated` ends the episode.
    A `RewardWrapper` is applied. Gymnasium's wrappers for observations, rendering, statistics and
    time limits are ignored: for a time limit, solve with a `horizon`.

    Raises:
        ValueError: If any other wrapper overrides `step`, or if `P` is missing or invalid.
    """
    reward_wrappers, base = _collect_reward_wrappers(env), env.unwrapped
    if not isinstance(table := getattr(base, "P", None), dict | list):
        raise ValueError(f"{type(base).__name__} does not list its transitions in an attribute P")
    if getattr(base, "fickle_passenger", False):
        raise ValueError("a fickle passenger is not in Taxi's table P, so the model would be wrong")
    transitions = [
        (state, action, next_state, float(prob), float(reward), bool(ended))
        for state, choices in _items(table)
        for action, outcomes in _items(choices)
        for prob, next_state, reward, ended in outcomes
        if prob != 0
    ]
    if not transitions:
        raise ValueError(f"the table P of {type(base).__name__} has no transitions")
    columns = list(zip(*transitions, strict=True))
    states = _read_indices(columns[0], "state", base, "observation_space")
    actions = _read_indices(columns[1], "action", base, "action_space")
    next_states = _read_indices(columns[2], "next state", base, "observation_space")
    probs, rewards, ended = map(np.array, columns[3:])
    for wrapper in reward_wrappers:
        rewards = _apply_reward_wrapper(wrapper, rewards, next_states)
    shape = int(max(states.max(), next_states.max())) + 1, int(actions.max()) + 1
    rows = states * shape[1] + actions
    listed, total = pair_sums(rows, np.ones(len(rows)), shape) > 0, pair_sums(rows, probs, shape)

    terminal = _find_terminal_states(base, listed.any(-1), next_states, ended)
    is_invalid = listed & ~terminal[:, None] & ~(np.abs(total - 1) <= ROW_TOLERANCE)
    if is_invalid.any():
        state, action = np.argwhere(is_invalid)[0]
        raise ValueError(
            f"state {state}, action {action}: the probabilities sum to "
            f"{total[state, action]:.7g}, not 1"
        )
    # An episode that ends in a non-terminal state is modeled as missing probability.
    lost = ended & ~terminal[next_states] & ~terminal[states]
    return build_from_outcomes(
        rows,
        next_states,
        probs,
        rewards,
        shape,
        discount,
        is_exit=lost,
        mask=None if listed.all() else listed,
        terminal=terminal if terminal.any() else None,
    )


def _items(table: Any) -> Any:
    return table.items() if isinstance(table, dict) else enumerate(table)


def _get_space_start(base: Any, space_name: str) -> int:
    """Return the first value of a `Discrete` space, and 0 for any other space."""
    import gymnasium

    space = getattr(base, space_name, None)
    return int(space.start) if isinstance(space, gymnasium.spaces.Discrete) else 0


def _read_indices(
    values: tuple[Any, ...], name: str, base: Any, space_name: str
) -> Int[np.ndarray, " N"]:
    try:
        indices = np.fromiter(map(operator.index, values), np.int64)
    except TypeError as error:
        raise ValueError(f"each {name} in P must be an integer: {error}") from None
    start = _get_space_start(base, space_name)
    if (minimum := min(start, int(indices.min()))) < 0:
        raise ValueError(
            f"{name} {minimum} is negative, but the model uses each {name} as an array index. "
            f"Number P and {space_name} from 0"
        )
    if indices.min() < start:
        raise ValueError(
            f"P has {name} {indices.min()}, but {space_name} has start={start}. "
            f"Index P by the values of {space_name}"
        )
    return indices


def _find_terminal_states(
    base: Any,
    has_rows: Bool[np.ndarray, " S"],
    next_states: Int[np.ndarray, " N"],
    ended: Bool[np.ndarray, " N"],
) -> Bool[np.ndarray, " S"]:
    """Find the states in which no episode takes an action."""
    states = np.arange(len(has_rows))
    is_visited = np.isin(states, next_states[~ended])
    terminal = ~has_rows
    # Without the initial distribution, any state that has rows may start an episode.
    if (initial := getattr(base, "initial_state_distrib", None)) is not None:
        start = _get_space_start(base, "observation_space")
        offset = start if start and len(initial) == base.observation_space.n else 0
        is_visited |= np.isin(states, np.flatnonzero(initial) + offset)
        terminal |= np.isin(states, next_states[ended]) & ~is_visited
    if (is_missing := is_visited & ~has_rows).any():
        raise ValueError(f"state {is_missing.argmax()} is reachable, but has no transitions in P")
    return terminal


def _collect_reward_wrappers(env: Any) -> list[Any]:
    """Return the reward wrappers, innermost first. Raise for a wrapper with an unknown effect."""
    import gymnasium

    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"expected a Gymnasium environment, not {type(env).__name__}")
    if not isinstance(env, gymnasium.Wrapper):
        return []
    owner = next(cls for cls in type(env).__mro__ if "step" in vars(cls))
    if "step" not in vars(env):
        if owner is gymnasium.RewardWrapper:
            return [*_collect_reward_wrappers(env.env), env]
        if owner.__module__.startswith("gymnasium.") and owner.__name__ in _TRANSPARENT_WRAPPERS:
            return _collect_reward_wrappers(env.env)
    raise ValueError(
        f"the wrapper {type(env).__name__} changes step, so P may not describe the environment. "
        "For the model without it, pass the environment that it wraps, or env.unwrapped"
    )


def _apply_reward_wrapper(
    wrapper: Any, rewards: Float[np.ndarray, " N"], next_states: Int[np.ndarray, " N"]
) -> Float[np.ndarray, " N"]:
    """Transform `rewards`. Raise if `wrapper.reward` is not a function of the reward alone."""
    attributes, transformed = vars(wrapper.unwrapped), []
    outputs: dict[float, float] = {}
    saved_state = {"s": attributes["s"]} if "s" in attributes else {}
    try:
        for reward, next_state in zip(rewards.tolist(), next_states.tolist(), strict=True):
            # Reward shaping reads `s`, where the toy-text environments keep the current state.
            attributes["s"] = next_state
            output = float(wrapper.reward(reward))
            transformed.append(output)
            if outputs.setdefault(reward, output) != output and not np.isnan(output):
                raise ValueError(
                    f"the wrapper {type(wrapper).__name__} maps the reward {reward} to both "
                    f"{outputs[reward]} and {output}, so it depends on more than the reward. "
                    "Put the transformed rewards in P, and pass env.unwrapped"
                )
    finally:
        del attributes["s"]
        attributes.update(saved_state)
    return np.array(transformed)
