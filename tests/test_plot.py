"""Pictures and printed summaries show the numbers that they are given."""

import io

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp import plot, problems


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO())


def test_grid(ax):
    assert plot.grid("..\n#G", [1.5, 2.5, 0, 0], [2, 1, 0, 0], ax=ax) is ax
    assert ax.images[0].get_array().tolist() == [[1.5, 2.5], [None, None]]
    arrows = ax.collections[0]
    assert_array_equal(np.sign([arrows.U, arrows.V]), [[1, 0], [0, 1]])
    assert ax.yaxis_inverted()
    with pytest.raises(ValueError, match=r"values must have shape \[4\]"):
        plot.grid("..\n#G", np.zeros((2, 4)), ax=ax)


def test_sensitivity(ax):
    plot.sensitivity([[1, 2, 3, -4]], ".", ax=ax)
    quarters = ax.collections[0]
    centres = [path.vertices[:3].mean(0) for path in quarters.get_paths()]
    assert_allclose(3 * np.array(centres), [(-1, 0), (0, 1), (1, 0), (0, -1)], atol=1e-15)
    assert (quarters.get_array().tolist(), quarters.get_clim()) == ([1, 2, 3, -4], (-4, 4))


def test_convergence(ax):
    solution = jm.solve(problems.forest(), history=True)
    curve, rate = plot.convergence({"_at $5 or $6": solution}, 0.5, ax=ax).lines
    assert_array_equal(curve.get_ydata(), solution.history[: solution.steps + 1])
    assert_allclose(rate.get_ydata()[:2], [solution.history[0], solution.history[0] / 2])
    assert ax.get_legend().texts[0].get_text() == r"_at \$5 or \$6"


def test_backup(ax):
    plot.backup(problems.forest(), 2, [0, 0, 10], ax=ax)
    texts = {text.get_text() for text in ax.texts}
    assert {"action 0\nr = 4\nQ = 12.1", "action 1\nr = 2\nQ = 2", "0.1", "0.9"} <= texts


def test_summaries():
    mdp = problems.forest(discount=[0.5, 0.9])
    assert repr(mdp) == "MDP(states=3, actions=2, batch=(2,), discount=0.5 to 0.9, sparse, float64)"
    solution = jm.solve(mdp, max_steps=[0, 99], strict=False)
    assert repr(solution).startswith(
        "Solution(1 converged, 1 max steps, values[2, 3]=2 to 33.484, "
    )
    assert repr(jax.eval_shape(jm.solve, mdp)).startswith("Solution(values=ShapeDtypeStruct")
