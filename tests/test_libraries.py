"""Models from pymdptoolbox and QuantEcon, against those libraries."""

import contextlib
import io
import types

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from tests import models, reference


def as_sparse(matrices):
    return [scipy.sparse.csr_matrix(matrix) for matrix in matrices]


def as_objects(matrices):
    cells = np.empty(len(matrices), object)
    cells[:] = as_sparse(matrices)
    return cells


@pytest.mark.slow
@pytest.mark.parametrize("store", [np.array, list, as_sparse, as_objects])
@pytest.mark.parametrize("form", ["S", "S, A", "A, S, S", "sparse"])
def test_toolbox(rng, store, form):
    toolbox = pytest.importorskip("mdptoolbox.mdp")
    P = models.garnet(rng, 4, 4, 2)[0].swapaxes(0, 1)
    R = rng.random({"S": 4, "S, A": (4, 4)}.get(form, (4, 4, 4)))
    with contextlib.redirect_stdout(io.StringIO()):
        theirs = toolbox.PolicyIteration(P, np.tile(R, (4, 1)).T if form == "S" else R, 0.9)
        theirs.run()
    ours = jm.solve(jm.from_toolbox(store(P), as_sparse(R) if form == "sparse" else R, 0.9))
    assert_allclose(ours.values, theirs.V, rtol=1e-9)
    assert_array_equal(ours.policy, theirs.policy)


def test_toolbox_shapes():
    with pytest.raises(ValueError, match=r"P must have shape \[A, S, S\], not \[3, 2, 3\]"):
        jm.from_toolbox(np.ones((3, 2, 3)), np.ones((3, 2)), 0.9)
    with pytest.raises(ValueError, match=r"with S = 3 and A = 2, not \[2, 3\]"):
        jm.from_toolbox(np.ones((2, 3, 3)), np.ones((2, 3)), 0.9)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["product", "pairs", "sparse pairs"])
def test_quantecon(rng, form):
    markov = pytest.importorskip("quantecon.markov")
    P, R = models.garnet(rng, 120, 3, 2)
    R[::2, 2] = R[1::3, 0] = -np.inf
    states, actions = rng.permutation(np.argwhere(np.isfinite(R))).T
    rows = scipy.sparse.csr_matrix(P[states, actions]) if "sparse" in form else P[states, actions]
    given = (R, P, 0.95) if form == "product" else (R[states, actions], rows, 0.95, states, actions)
    theirs = markov.DiscreteDP(*given)
    ours, exact = jm.solve(jm.from_quantecon(theirs)), theirs.solve("policy_iteration")
    assert reference.distance(ours.values, exact.v) <= ours.error_bound + 1e-13
    assert_array_equal(ours.policy, exact.sigma)


FOREST_P = np.array([[[0.1, 0.9], [0.1, 0.9]], [[1, 0], [1, 0]]])
FOREST_R = np.array([[0.0, 0], [4, 2]])


def as_reversed_dict(items):
    return dict(reversed(list(enumerate(items))))


@pytest.mark.slow
def test_toolbox_solver_attributes():
    toolbox = pytest.importorskip("mdptoolbox.mdp")
    solver = toolbox.PolicyIteration(*pytest.importorskip("mdptoolbox.example").forest(S=2), 0.9)
    assert_allclose(jm.solve(jm.from_toolbox(solver.P, solver.R, 0.9)).values, [32.4, 36.4])


@pytest.mark.parametrize(
    "R", [tuple(FOREST_R.T), as_reversed_dict(FOREST_R.T), FOREST_R.tolist(), ((0.0, 0), (4, 2))]
)
@pytest.mark.parametrize("container", [tuple, as_reversed_dict])
def test_toolbox_containers(container, R):
    mdp = jm.from_toolbox(container(FOREST_P), R, 0.9)
    assert_array_equal(mdp.transitions, FOREST_P.swapaxes(0, 1))
    assert_array_equal(mdp.rewards, FOREST_R)


@pytest.mark.parametrize("R", [[np.array([3.0, 4])], [np.array([3.0]), np.array([4.0])]])
def test_toolbox_list_of_vectors_with_unambiguous_shape(R):
    assert_array_equal(jm.from_toolbox(FOREST_P[:1], R, 0.9).rewards, [[3], [4]])


@pytest.mark.parametrize(
    ("P", "R", "message"),
    [
        (FOREST_P, list(FOREST_R), "R is ambiguous: with S = A = 2"),
        (dict(enumerate(FOREST_P, 1)), FOREST_R, r"keys of P must be the actions 0 to 1, not \[1"),
        (FOREST_P, {0: 1.0, 1: 2.0}, "each value of the dict R must be an array"),
        (FOREST_P[:1], {0: [1.0], 1: [2.0]}, "a dict R must have A = 1 arrays of length S = 2"),
    ],
)
def test_toolbox_ambiguous_container_raises(P, R, message):
    with pytest.raises(ValueError, match=message):
        jm.from_toolbox(P, R, 0.9)


def test_toolbox_forwards_model_options():
    mask, terminal = [[True, False], [True, True]], [False, True]
    mdp = jm.from_toolbox(
        FOREST_P / 2, FOREST_R, 0.9, mask=mask, terminal=terminal, minimize=True, substochastic=True
    )
    assert_array_equal(mdp.mask, mask)
    assert_array_equal(mdp.terminal, terminal)
    assert (mdp.minimize, mdp.substochastic) == (True, True)


@pytest.mark.parametrize("store_P", [np.array, as_sparse])
@pytest.mark.parametrize("store_R", [np.array, as_sparse])
def test_toolbox_ignores_rewards_outside_the_support(store_P, store_R):
    R = np.array([[[10, 20], [-np.inf, 0]], [[3, -np.inf], [0, np.nan]]])
    mdp = jm.from_toolbox(store_P(FOREST_P), store_R(R), 0.9)
    assert_allclose(mdp.rewards, [[19, 3], [-np.inf, 0]])


@pytest.mark.parametrize("row_sum", [1, 0.5])
@pytest.mark.parametrize("form", ["product", "pairs", "sparse pairs"])
def test_quantecon_row_sums_and_index_dtype(form, row_sum):
    Q = np.array([[[0, row_sum], [1, 0]], [[0, 1], [0, 0]]], ">f8")
    R = np.array([[1, 2], [3, -np.inf]])
    ddp = types.SimpleNamespace(Q=Q, R=R, beta=0.9, s_indices=None, num_states=2)
    if form != "product":
        ddp.s_indices, ddp.a_indices = pairs = tuple(np.array([[0, 0, 1], [0, 1, 0]], np.uint64))
        ddp.Q = scipy.sparse.csr_matrix(Q[pairs].astype(float)) if "sparse" in form else Q[pairs]
        ddp.R = R[pairs]
    mdp = jm.from_quantecon(ddp)
    assert mdp.substochastic == (row_sum < 1)
    assert_array_equal(mdp.transitions, Q)
    assert_array_equal(mdp.rewards, R)


@pytest.mark.slow
def test_quantecon_substochastic_values():
    markov = pytest.importorskip("quantecon.markov")
    ddp = markov.DiscreteDP(FOREST_R, FOREST_P.swapaxes(0, 1) / 2, 0.9)
    values = np.array(jm.solve(jm.from_quantecon(ddp)).values)
    assert_allclose(values, ddp.bellman_operator(values))
