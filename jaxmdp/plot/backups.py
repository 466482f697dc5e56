"""The backup diagram of a state."""

import operator

import numpy as np

from jaxmdp.bellman.operators import q_values
from jaxmdp.models.processes import MDP, Data, unwrap
from jaxmdp.plot.canvas import Axes, axes

# The most actions to draw, and about the most successors.
_ACTIONS, _LEAVES = 4, 12
_BEST, _PLAIN = "tab:red", "0.35"


def backup(mdp: MDP, state: int, values: Data | None = None, *, ax: Axes | None = None) -> Axes:
    """A state, its actions and where they lead. Only the likeliest successors are drawn.

    Args:
        mdp: One model.
        state: The state at the root.
        values: `[S]`. With them, each action shows its Q, and the best is red.
        ax: Where to draw.
    """
    model, state = unwrap(mdp, MDP), operator.index(state)
    if mdp.batch_shape:
        raise ValueError(f"a diagram shows one model, not a batch of {list(mdp.batch_shape)}")
    if not 0 <= state < mdp.num_states:
        raise ValueError(f"the state is {state}, but states run from 0 to {mdp.num_states - 1}")
    rewards = np.asarray(model.rewards[state])
    q = rewards if values is None else np.asarray(q_values(mdp, values)[state])
    allowed = np.flatnonzero(model.active[state])
    ranked = allowed[np.argsort(-model.sign * q[allowed], kind="stable")]
    shown, ax = np.sort(ranked[:_ACTIONS]), axes(ax)

    def label(x: float, y: float, text: str, align: str = "center", colour: str = "k") -> None:
        box = {"facecolor": "white", "linewidth": 0, "pad": 1}
        ax.text(x, y, text, ha="center", va=align, size=8, color=colour, bbox=box)

    def node(x: float, y: float, number: int, side: int) -> None:
        circle = {"boxstyle": "circle", "facecolor": "white"}
        ax.text(x, y, str(number), ha="center", va="center", size=9, bbox=circle)
        if values is not None:
            label(x, y + 0.2 * side, f"{np.asarray(values)[number]:.3g}")

    most = max(_LEAVES // max(len(shown), 1), 2)
    branches = [_successors(*model.transitions.rows().one(state, action), most) for action in shown]
    widths = np.array([max(len(branch), 2) + 0.5 for branch in branches])
    for action, branch, x in zip(shown, branches, widths.cumsum() - widths / 2, strict=True):
        colour = _BEST if values is not None and action == ranked[0] else _PLAIN
        ax.plot([widths.sum() / 2, x], [2, 1], color=colour, marker="o", markevery=[1])
        text = f"action {action}\n{'cost' if model.minimize else 'r'} = {rewards[action]:.3g}"
        label(x, 1.08, text + f"\nQ = {q[action]:.3g}" * (values is not None), "bottom", colour)
        for place, (next_state, prob) in enumerate(branch):
            leaf = x + place - (len(branch) - 1) / 2
            ax.plot([x, leaf], [1, 0], color=colour, lw=0.5 + 2 * prob, zorder=1)
            label((x + 3 * leaf) / 4, 0.25, f"{prob:.2g}")
            if next_state is None:
                label(leaf, 0, "others")
            else:
                node(leaf, 0, next_state, -1)
    node(widths.sum() / 2, 2, state, 1)
    if len(shown) < len(allowed):
        ax.set_title(f"The best {len(shown)} of {len(allowed)} actions", size=9)
    ax.set(xlim=(-0.2, widths.sum() + 0.2), ylim=(-0.35, 2.35))
    ax.set_axis_off()
    return ax


def _successors(
    next_states: np.ndarray, probs: np.ndarray, most: int
) -> list[tuple[int | None, float]]:
    """Each successor with its probability. None stands for all but the likeliest."""
    states, places = np.unique(next_states[probs > 0], return_inverse=True)
    totals = np.bincount(places, probs[probs > 0])
    kept = np.sort(np.argsort(-totals, kind="stable")[: most - (len(states) > most)])
    found: list[tuple[int | None, float]] = [(int(states[i]), totals[i]) for i in kept]
    return found + [(None, totals.sum() - totals[kept].sum())] * (len(kept) < len(states))
