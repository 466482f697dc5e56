"""Grid worlds from a text map."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Shaped

from jaxmdp.models.processes import Data
from jaxmdp.problems.tables import Tables, library, problem, stack

Layout = str | bytes | Sequence[str | bytes | Sequence[str | bytes]] | np.ndarray

# Left, down, right and up, as (row, column): the order of Gymnasium's FrozenLake.
MOVES = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])
WALL, HOLE, GOAL, _OPEN = "#", "H", "G", ".FS"


def _join_cells(cells: Any) -> str:
    """Convert a cell or a row of cells to text. Gymnasium stores its maps as arrays of bytes."""
    if isinstance(cells, str):
        return cells
    if isinstance(cells, bytes):
        return cells.decode(errors="replace")
    if not np.iterable(cells):
        raise ValueError(f"the cells of layout must be characters, not {type(cells).__name__}")
    return "".join(map(_join_cells, cells))


def read_layout(layout: Layout) -> Shaped[np.ndarray, "rows columns"]:
    """The cells of a map, as upper-case characters. Spaces and empty lines are ignored."""
    lines = layout.splitlines() if isinstance(layout, str | bytes) else layout
    rows = [row for line in lines if (row := "".join(_join_cells(line).split()).upper())]
    if not rows:
        raise ValueError("the map is empty")
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"row {number} of the map has {len(row)} cells, but row 0 has {len(rows[0])}. "
                "Write an open cell as '.', not as a space"
            )
        if strays := set(row) - set(WALL + HOLE + GOAL + _OPEN):
            raise ValueError(
                f"row {number} of the map has {min(strays)!r}. Use '.', 'F' or 'S' for an open "
                "cell, '#' for a wall, 'H' for a hole and 'G' for a goal"
            )
    return np.array(rows).view("U1").reshape(len(rows), -1)


@problem
def gridworld(
    layout: Layout,
    discount: Data = 0.99,
    *,
    slip: Data = 0.0,
    step_reward: Data = 0.0,
    goal_reward: Data = 1.0,
    hole_reward: Data = 0.0,
) -> Tables:
    """A grid world, as in Russell and Norvig's textbook and Gymnasium's FrozenLake.

    The state of a cell is `row * columns + column`. The actions are left, down, right and up.
    A move into a wall or off the map stays where it is. Holes, goals and walls are terminal.

    Args:
        layout: One line for each row: `.`, `F` or `S` for an open cell, `#` for a wall, `H` for a
            hole and `G` for a goal. It may be an array of characters, like FrozenLake's `desc`.
        discount: As in `MDP`.
        slip: The chance of going sideways, half to each side; 2/3 in FrozenLake.
        step_reward: Paid for each move. This and `slip` may be a number, `[rows, columns]` for the
            cell being left, or `[rows, columns, 4]` for each action too.
        goal_reward: Paid on entering a goal. This and the next may be `[rows, columns]`.
        hole_reward: Paid on entering a hole.
    """
    cells = read_layout(layout)
    xp, kinds, states = (
        library(slip, step_reward, goal_reward, hole_reward),
        cells.ravel(),
        np.arange(cells.size),
    )

    def table(name: str, value: Data, *actions: int) -> np.ndarray:
        given = xp.asarray(value)
        if given.shape not in ((), cells.shape, (*cells.shape, *actions)):
            raise ValueError(
                f"{name} must be a number or have the map's shape {list(cells.shape)}, "
                f"not {list(given.shape)}"
            )
        return given.reshape(cells.size if given.ndim else 1, -1)

    places = np.stack(np.divmod(states, cells.shape[1]), -1)[:, None] + MOVES
    targets = places.clip(0, np.array(cells.shape) - 1) @ [cells.shape[1], 1]
    terminal = np.isin(kinds, [WALL, HOLE, GOAL])
    targets = np.where((kinds[targets] == WALL) | terminal[:, None], states[:, None], targets)
    next_states = stack(*(np.roll(targets, turn, 1) for turn in (0, 1, -1)))

    sideways = table("slip", slip, 4)
    probs = stack(1 - sideways, sideways / 2, sideways / 2)
    entering = xp.where(kinds == GOAL, table("goal_reward", goal_reward)[:, 0], 0)
    entering = xp.where(kinds == HOLE, table("hole_reward", hole_reward)[:, 0], entering)
    rewards = table("step_reward", step_reward, 4) + (probs * entering[next_states]).sum(-1)
    rewards = xp.where(terminal[:, None], 0, rewards)
    return Tables(next_states, probs, rewards, discount, terminal=terminal)
