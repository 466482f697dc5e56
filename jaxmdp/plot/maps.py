"""Values, policies and derivatives as coloured maps."""

from typing import Any

import numpy as np

from jaxmdp.models.processes import Data
from jaxmdp.plot.canvas import Axes, axes
from jaxmdp.problems.grid import GOAL, HOLE, MOVES, WALL, Layout, read_layout

# Beyond this many cells, numbers in them would be too small to read.
_LABELLED = 100


def grid(
    layout: Layout,
    values: Data | None = None,
    policy: Data | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """A grid world's values as colours, and its policy as arrows.

    Args:
        layout: The map given to `problems.gridworld`.
        values: `[S]`.
        policy: Actions `[S]`, or probabilities `[S, 4]`, which set the arrows' lengths.
        ax: Where to draw.
    """
    cells, ax = read_layout(layout), axes(ax)
    is_open = ~np.isin(cells, [WALL, HOLE, GOAL])
    rows, columns = np.nonzero(is_open)
    if values is not None:
        shown = np.ma.masked_where(~is_open, _on_map(values, "values", cells))
        # Leaving out the darkest colours keeps black marks readable.
        image = ax.imshow(shown, cmap=_light_colours())
        ax.figure.colorbar(image, ax=ax, label="Value")
        if cells.size <= _LABELLED:
            lowered = 0 if policy is None else 0.38
            for row, column in np.argwhere(is_open).tolist():
                text = f"{shown[row, column]:.3g}"
                ax.text(column, row + lowered, text, ha="center", va="center", fontsize=7)
    if policy is not None:
        given = np.asarray(policy)
        if given.dtype.kind == "f":
            weights, tail = _on_map(given, "policy", cells, 4)[is_open], 0.0
        else:
            weights, tail = _on_map(given, "policy", cells)[is_open][:, None] == np.arange(4), 0.5
        cell, action = np.nonzero(weights > 0.02)
        dy, dx = (0.45 * weights[cell, action][:, None] * MOVES[action]).T
        starts = columns[cell] - tail * dx, rows[cell] - tail * dy
        ax.quiver(*starts, dx, dy, angles="xy", scale_units="xy", scale=1, units="xy", width=0.03)
    return _draw_cells(ax, cells)


def sensitivity(derivatives: Data, layout: Layout | None = None, *, ax: Axes | None = None) -> Axes:
    """Derivatives of one number, such as dV(start)/dR, in colours that are white at zero.

    Args:
        derivatives: `[S]` or `[S, A]`; without a layout, also `[S, A, S]`.
        layout: The map of a grid world. Each action gets the quarter of the cell that it faces.
        ax: Where to draw.
    """
    given, ax = np.asarray(derivatives, float), axes(ax)
    reach = np.abs(given[np.isfinite(given)]).max(initial=0) or 1
    colours: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
    image: Any
    if layout is None:
        if not 1 <= given.ndim <= 3:
            raise ValueError(
                f"derivatives must be [S], [S, A] or [S, A, S], not {list(given.shape)}"
            )
        table = given.reshape(-1, given.shape[-1]).T if given.ndim > 1 else given[None]
        image = ax.imshow(table, aspect="auto", **colours)
        labels = [("State", ""), ("State", "Action"), ("State × actions + action", "Next state")]
        ax.set(xlabel=labels[given.ndim - 1][0], ylabel=labels[given.ndim - 1][1])
        ax.locator_params(integer=True, min_n_ticks=1)
    else:
        cells = read_layout(layout)
        table = _on_map(given, "derivatives", cells, *[4][: given.ndim - 1])
        centres = np.indices(cells.shape).reshape(2, -1).T[:, None, None]
        sides = MOVES[:, ::-1] / 2
        corners = centres + np.stack([0 * MOVES, MOVES / 2 + sides, MOVES / 2 - sides], 1)
        y, x = corners.reshape(-1, 2).T
        quarters = np.broadcast_to(table.reshape(cells.size, -1), (cells.size, 4)).ravel()
        triangles = np.arange(len(x)).reshape(-1, 3)
        image = ax.tripcolor(x, y, quarters, triangles=triangles, **colours)
        _draw_cells(ax, cells)
    ax.figure.colorbar(image, ax=ax, label="Derivative")
    return ax


def _on_map(table: Data, name: str, cells: np.ndarray, *actions: int) -> np.ndarray:
    given = np.asarray(table)
    if given.shape != (cells.size, *actions):
        raise ValueError(
            f"{name} must have shape {[cells.size, *actions]} for this map, not {list(given.shape)}"
        )
    return given.reshape(*cells.shape, *actions)


def _light_colours() -> Any:
    import matplotlib

    return matplotlib.colors.ListedColormap(matplotlib.colormaps["viridis"](np.linspace(0.35, 1)))


def _draw_cells(ax: Axes, cells: np.ndarray) -> Axes:
    height, width = cells.shape
    colours = np.zeros((height, width, 4))
    for kind, shade in (WALL, 0.25), (HOLE, 0.7), (GOAL, 1.0):
        colours[cells == kind] = shade, shade, shade, 1
    ax.imshow(colours, zorder=1.5)
    for row, column in np.argwhere((cells == GOAL) | ((cells == HOLE) & (cells.size <= 1000))):
        size = min(14, 200 / max(cells.shape))
        ax.text(column, row, cells[row, column], ha="center", va="center", weight="bold", size=size)
    if cells.size <= 1000:
        ax.hlines(np.arange(height) - 0.5, -0.5, width - 0.5, "0.5", lw=0.5)
        ax.vlines(np.arange(width) - 0.5, -0.5, height - 0.5, "0.5", lw=0.5)
    ax.set(
        xticks=[], yticks=[], xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), aspect="equal"
    )
    return ax
