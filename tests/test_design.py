"""`design` on problems whose best parameters are known."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp import DesignStatus
from jaxmdp.analysis.descent import make_optimizer_key
from tests import models
from tests.test_programs import scale_cotangent

SGD = optax.sgd(0.1)


def one_state(reward):
    """Worth twice its reward."""
    return jm.MDP([[[1.0]]], jnp.reshape(reward, (1, 1)), 0.5)


@pytest.mark.slow_except("float32")
def test_steps_are_plain_gradient_descent_and_see_a_changed_closure(dtype, capsys):
    def loss(reward, solution):
        return (solution.values[0] - target[0]) ** 2

    for target in np.array([[3.0], [5.0]], dtype):
        found = jm.design(one_state, loss, 0, SGD, 4, history=True, progress=True)
        rewards = target[0] / 2 * (1 - 0.2 ** np.arange(5))
        assert_allclose([*found.history, found.params], rewards, rtol=1e-5)
        assert_allclose([*found.losses, found.loss], (2 * rewards - target[0]) ** 2, rtol=1e-3)
        assert (found.status, found.steps) == (DesignStatus.FINISHED, 4)
        assert "4/4" in capsys.readouterr().err


@pytest.mark.core
def test_each_start_ends_for_its_own_reason_with_its_last_good_parameters(caplog):
    # Each step adds 0.1 to x, and each start but the first meets its own trouble past 0.25.
    def build(p):
        late, kind = p["x"] > 0.25, jax.lax.stop_gradient(p["kind"])
        row = jnp.where(late & (kind == 1), 2.0, 1.0).reshape(1, 1, 1)
        return jm.MDP(row, jnp.where(late & (kind == 2), 1e308, 1.0).reshape(1, 1), 0.5)

    def loss(p, solution):
        late, kind = p["x"] > 0.25, jax.lax.stop_gradient(p["kind"])
        cusp = jnp.sqrt(jnp.where(late & (kind == 4), 0 * p["x"], 1))
        return jnp.where(late & (kind == 3), jnp.nan, solution.values[0] + cusp - p["x"])

    found = jm.design(build, loss, {"x": np.zeros(5), "kind": np.arange(5)}, SGD, 6, starts=True)
    assert_array_equal(found.status, list(DesignStatus))
    assert_allclose(found.params["x"], [0.6, 0.2, 0.2, 0.2, 0.3])
    assert_array_equal(np.isfinite(found.losses).sum(-1), [6, 3, 3, 3, 4])
    assert_allclose(found.solution.values, 2)
    assert "4 of 5 starts; start 1 ended with INVALID_MODEL at step 3" in caplog.text


@pytest.mark.slow
def test_lbfgs_fits_a_soft_policy_over_a_horizon_under_vmap(rng):
    P, R = models.full_rows(rng, 3, 2)

    def build(scale):
        return jm.MDP(P, scale * R, 0.9)

    def fit(scale):
        options = {"horizon": 3, "temperature": 0.5}
        target = jm.solve(build(scale), **options).policy

        def loss(_, solution):
            return -(target * solution.log_policy).sum()

        return jm.design(build, loss, 1.0, optax.lbfgs(), 60, **options)

    found = jax.vmap(fit)(jnp.array([2.0, -3.0]))
    assert_allclose(found.params, [2, -3], rtol=1e-6)
    assert (found.steps < 60).all()
    assert_array_equal(found.losses[:, -1], found.loss)


@pytest.mark.slow
def test_adam_moves_mass_within_a_support_and_solves_start_warm():
    support = np.array([[1, 1, 0], [1, 1, 1], [0, 1, 1]], bool)

    def project(p):
        return jm.project_rows(p[0], support), jm.project_discount(p[1], high=0.9)

    found = jm.design(
        lambda p: jm.MRP(p[0], [1.0, 2.0, 3.0], 0.9),
        lambda p, solution: -p[1] * solution.values.sum(),
        (np.array([[1.0, 0, 0], [1, 0, 0], [0, 1, 0]]), 0.5),
        optax.adam(0.05),
        80,
        project=project,
        solver=jm.Iterative(),
    )
    assert_allclose(found.params[0], [[0, 1, 0], [0, 0, 1], [0, 0, 1]], atol=1e-12)
    assert found.params[1] == 0.9
    assert found.solution.steps == 0


@given(
    arrays(float, 5, elements=st.floats(-1e6, 1e6)),
    arrays(bool, 5),
    st.sampled_from([0.0, 1e-9, 0.1]),
)
def test_rows_project_to_the_nearest_law_on_their_support(row, support, least):
    found = np.asarray(jm.project_rows(row, support, least))
    assert not found[~support].any()
    if support.any():
        assert_allclose(found.sum(), 1, rtol=1e-14)
        assert found[support].min() >= least
        # No vertex of the allowed set lies downhill.
        pull = (row - row[support].max() - found)[support]
        assert (pull.max() - pull[found[support] > least + 1e-12]).max() < 1e-9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": np.nan}, "reward is nan"),
        ({"objective": lambda p, s: s.values}, r"one number, not \[1\]"),
        ({"objective": lambda p, s: s.policy.sum().astype(float)}, "identically zero"),
        ({"starts": True}, "same first axis"),
        ({"steps": -1}, "steps must be"),
        ({"optimizer": optax.sgd}, "must come from Optax"),
        ({"project": lambda p: p[None]}, "same shapes"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    given = {"objective": lambda p, s: s.values[0], "params": 1.0, "optimizer": SGD, "steps": 1}
    with pytest.raises((ValueError, TypeError), match=message):
        jm.design(one_state, **given | changes)


@pytest.mark.slow
def test_a_line_search_waits_out_a_warm_up():
    rate = optax.linear_schedule(0, 0.1, 1, transition_begin=5)
    optimizer = optax.chain(optax.sgd(rate), optax.scale_by_backtracking_linesearch(5))
    found = jm.design(one_state, lambda _, s: (s.values[0] - 3) ** 2, 0.0, optimizer, 40)
    assert_allclose(found.params, 1.5)


@pytest.fixture
def closed_form_solve(monkeypatch):
    """Replace the solver for `one_state`, whose compilation would dominate these tests."""

    def solve(mdp, init):
        values, zero = 2 * mdp.rewards[0], jnp.int32(0)
        return jm.Solution(values, zero[None], jnp.zeros(()), zero, zero, None, None)

    monkeypatch.setattr(sys.modules["jaxmdp.analysis.design"], "solve", solve)


@pytest.mark.usefixtures("closed_form_solve")
def test_changed_derivative_rule_is_used_and_an_unchanged_one_is_not_recompiled(caplog):
    def compute_loss(reward, solution):
        return scale_cotangent(scale, solution.values[0])

    for scale in 1.0, -1.0:
        assert_allclose(jm.design(one_state, compute_loss, 0.0, SGD, 1).params, -0.2 * scale)
    with jax.log_compiles():
        jm.design(one_state, compute_loss, 0.0, SGD, 1)
    assert "XLA compilation" not in caplog.text


@pytest.mark.usefixtures("closed_form_solve")
def test_changed_schedule_is_used_and_an_unchanged_one_is_not_recompiled(caplog):
    optimizer = optax.sgd(lambda step: rate)
    run = functools.partial(jm.design, one_state, lambda _, s: s.values[0], 0.0, optimizer, 1)
    for rate in 0.1, 0.3:
        assert_allclose(run().params, -2 * rate)
    with jax.log_compiles():
        run()
    assert "XLA compilation" not in caplog.text
    for library_optimizer in optax.lbfgs(), optax.adam(optax.linear_schedule(1, 0, 9)):
        assert make_optimizer_key(library_optimizer, 0.0) is None


SAM_OPTIMIZERS = SGD, optax.sgd(0.025)


@pytest.mark.usefixtures("closed_form_solve")
@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        # The gradient is 8 x, so SGD multiplies x by 0.2, and SAM's ascent step by 1.2.
        (optax.chain(optax.identity(), optax.contrib.sam(*SAM_OPTIMIZERS)), 0.04),
        (optax.contrib.sam(*SAM_OPTIMIZERS, opaque_mode=True), 0.04**2),
        (optax.lookahead(SGD, sync_period=2, slow_step_size=0.5), 0.52),
        # The first step is clipped to 0.5, and the second is half a Newton step.
        (optax.contrib.sophia(0.5, b1=0, b2=0, gamma=1, weight_decay=0, update_interval=1), 0.25),
    ],
)
def test_optimizers_with_their_own_calling_conventions(optimizer, expected):
    result = jm.design(one_state, lambda _, s: s.values[0] ** 2, 1.0, optimizer, 2)
    assert result.status == DesignStatus.FINISHED
    assert_allclose(result.params, expected)
