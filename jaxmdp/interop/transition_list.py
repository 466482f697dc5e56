"""A model from a CSV file with one transition in each row."""

import numpy as np

from jaxmdp.core.files import PathLike
from jaxmdp.interop.csv_columns import Columns, read_columns
from jaxmdp.interop.entries import build_from_outcomes, pair_sums
from jaxmdp.interop.extra_columns import check_extra_column
from jaxmdp.models.distributions import ROW_TOLERANCE
from jaxmdp.models.processes import MDP, Data

# Each column's names, in lower case and without spaces or punctuation.
_NAMES = {
    "state": "state idstatefrom from fromstate statefrom currentstate source s",
    "action": "action idaction a",
    "next state": "nextstate idstateto to tostate stateto next target successor s' snext",
    "probability": "probability prob transitionprobability p",
    "reward": "reward rewards r cost costs",
}
# A file may number this many pairs of a state and an action, or so many for each of its rows.
_MOST_PAIRS, _PAIRS_PER_ROW = 2**24, 32


def read_transition_list(path: PathLike, discount: Data | None, terminal_if_unlisted: bool) -> MDP:
    """The model of a file. Pairs that it does not list are masked."""
    columns = read_columns(path, {role: set(names.split()) for role, names in _NAMES.items()})
    for column in columns.extras:
        check_extra_column(column, discount)
    if discount is None:
        raise ValueError("a CSV file holds no discount, so one must be given")
    shape, (states, actions, next_states) = _indices(columns)
    probs, rewards = columns.numbers["probability"], columns.numbers["reward"]
    columns.refuse(
        ~((probs >= 0) & (probs <= 1 + ROW_TOLERANCE)), "probability", "is not in [0, 1]"
    )
    minimize = columns.names["reward"].startswith("cost")
    forbids = rewards == (np.inf if minimize else -np.inf)
    columns.refuse(~np.isfinite(rewards) & ~forbids, "reward", "is not finite")

    rows, possible = states * shape[1] + actions, probs > 0
    listed, totals = np.zeros(shape, bool), pair_sums(rows, probs, shape).ravel()
    listed.flat[rows] = True
    if (wrong := np.abs(totals - 1)[rows] > ROW_TOLERANCE).any():
        first = int(wrong.argmax())
        raise ValueError(
            f"line {columns.line(first)}: the probabilities of state {states[first]}, action "
            f"{actions[first]} sum to {totals[rows[first]]:.7g}, not 1"
        )
    terminal = ~listed.any(-1)
    if not terminal_if_unlisted:
        fault = (
            "has no rows of its own, so the file may be cut short. If that state ends the episode, "
            "let it loop to itself and pay 0, or use the option terminal_if_unlisted"
        )
        columns.refuse(terminal[next_states] & possible, "next state", fault)
    return build_from_outcomes(
        rows,
        next_states,
        probs,
        rewards,
        shape,
        discount,
        mask=None if listed.all() else listed,
        terminal=terminal if terminal.any() else None,
        minimize=minimize,
    )


def _indices(columns: Columns) -> tuple[tuple[int, int], list[np.ndarray]]:
    """The numbers of states and actions, and the three columns of indices."""
    found = {role: columns.numbers[role] for role in ("state", "action", "next state")}
    for role, numbers in found.items():
        whole = (numbers >= 0) & (numbers == np.floor(numbers)) & (numbers < np.inf)
        columns.refuse(~whole, role, "is not a whole number, at least 0")
    counts = {role: int(numbers.max()) + 1 for role, numbers in found.items()}
    shape = max(counts["state"], counts["next state"]), counts["action"]
    rows = len(found["state"])
    if shape[0] * shape[1] > max(_MOST_PAIRS, _PAIRS_PER_ROW * rows):
        role = max(counts, key=lambda role: counts[role] / (np.median(found[role]) + 1))
        fault = (
            f"makes {shape[0]:,} states with {shape[1]:,} actions, far too many for {rows:,} rows. "
            "Number them from 0, without large gaps"
        )
        columns.refuse(found[role] == found[role].max(), role, fault)
    return shape, [numbers.astype(np.int64) for numbers in found.values()]
