"""How fast solvers converge."""

from collections.abc import Mapping

import numpy as np

from jaxmdp.criteria.solution import Solution
from jaxmdp.plot.canvas import Axes, axes


def convergence(
    solutions: Mapping[str, Solution], discount: float | None = None, *, ax: Axes | None = None
) -> Axes:
    """Each solver's error bound after each step. For a batch, that of the worst member.

    Args:
        solutions: Results of solving with `history=True`, by the name to show.
        discount: If given, also draw γ^k, the rate that contraction guarantees.
        ax: Where to draw.
    """
    curves = {}
    for name, solution in solutions.items():
        if solution.history is None:
            raise ValueError(f"{name!r} has no history. Solve with history=True")
        history = np.asarray(solution.history, float)
        worst = np.fmax.reduce(history.reshape(-1, history.shape[-1]))
        curves[name] = worst[~np.isnan(worst)]
    ax = axes(ax)
    lines = [ax.plot(x, marker="." if len(x) < 60 else "")[0] for x in curves.values()]
    # A dollar sign in a name would otherwise start a formula.
    labels = [str(name).replace("$", r"\$") for name in curves]
    if discount is not None:
        start = max(curve[0] for curve in curves.values())
        lines += ax.plot(start * discount ** np.arange(max(map(len, curves.values()))), "k--", lw=1)
        labels.append(r"$\gamma^k$")
    ax.set(yscale="log", xlabel="Step $k$", ylabel="Error bound")
    ax.locator_params("x", integer=True)
    ax.legend(lines, labels)
    return ax
