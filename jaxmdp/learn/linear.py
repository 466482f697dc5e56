"""Values that are linear in some features of the state."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from jaxmdp.analysis.visits import read_followed, read_weights
from jaxmdp.core import inputs
from jaxmdp.core.numerics import magnitude, matmul, row_sums
from jaxmdp.core.pytrees import PerAction, PerState, batch_shape, map_members
from jaxmdp.core.tables import entry
from jaxmdp.learn.arguments import LONG_EPISODE
from jaxmdp.learn.loop import Draw, Layout, Learner, LearningTask, Results
from jaxmdp.learn.rates import forgetting
from jaxmdp.learn.results import Learned, learn
from jaxmdp.learn.updates import td_error
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Policy
from jaxmdp.models.processes import MDP, MRP, Data
from jaxmdp.models.rows import Index
from jaxmdp.models.validation import check_policy, is_valid


def linear_td(
    mdp: MDP | MRP,
    policy: Data | None,
    features: Data,
    key: PRNGKeyArray,
    steps: int,
    *,
    behavior: Data | None = None,
    init: Data | None = None,
    step_size: Any = None,
    initial: Data | None = None,
    episode_length: int | None = None,
    curve: bool | int = False,
) -> Learned:
    """The `.weights` and `.values` of a policy by semi-gradient TD(0).

    Without `initial`, it follows each episode for up to 1,000 steps too, since restarts that the
    policy would not make can cause divergence.

    Args:
        mdp: As in `td0`.
        policy: As in `td0`.
        features: `[..., S, F]`. The values are `features @ weights`, and 0 in terminal states.
        key: As in `td0`.
        steps: As in `td0`.
        behavior: Another policy to act by, with importance ratios. That can diverge.
        init: `[..., F]`, the first weights; zero by default.
        step_size: As in `td0`. By default it falls with the steps, and each update is
            scaled as if the features were orthonormal.
        initial: As in `td0`.
        episode_length: As in `td0`.
        curve: As in `td0`.
    """
    model, followed = read_followed(mdp, policy, "linear_td")
    table = _read_features(features, model)
    first = inputs.as_array(np.zeros(table.shape[-1]) if init is None else init, "init")
    inputs.check_axes(first, "init", "F", table.shape[-1:])
    inputs.broadcast_batches(features=table.shape[:-2], init=first.shape[:-1])
    first = inputs.on_device(first, model.dtype)
    given: dict[str, Any] = {"features": table, "init": first, "policy": followed}
    if behavior is not None:
        given["behavior"] = read_followed(mdp, behavior, "linear_td")[1]
    size = map_members(_largest_value, PerAction(table), PerState(first))
    length = LONG_EPISODE if episode_length is None else episode_length
    options = {"step_size": step_size, "initial": initial, "episode_length": length}
    return learn(_LinearTD, mdp, policy, key, steps, curve, size, **given | options)


def minimize_bellman_error(
    mdp: MDP | MRP, policy: Data | None, features: Data, weights: Data | None = None
) -> Learned:
    """The linear values v with the least mean square of R + γ P v - v, by least squares.

    It reads the model, not samples. It cannot diverge, and is differentiable where the features
    are independent.

    Args:
        mdp: As in `td0`.
        policy: As in `td0`.
        features: As in `linear_td`.
        weights: `[..., S]`, how much each state's error counts; by default, all alike.
    """
    model, followed = read_followed(mdp, policy, "minimize_bellman_error")
    table = PerAction(_read_features(features, model))
    counts = read_weights(
        np.ones(model.num_states) if weights is None else weights, "weights", model
    )
    if not inputs.is_traced(counts) and (counts < 0).any():
        raise ValueError("weights must not be negative")
    named = {"model": model, "policy": followed, "features": table, "weights": PerState(counts)}
    inputs.broadcast_batches(**{name: batch_shape(tree) for name, tree in named.items()})
    check_policy(model, followed)
    return map_members(_least_squares, *named.values())


def _read_features(features: Data, model: Model) -> Float[Array, "*batch S F"]:
    given = inputs.as_array(features, "features")
    count = max(given.shape[-1], 1) if given.ndim else 1
    inputs.check_axes(given, "features", "S, F", (model.num_states, count))
    if not inputs.is_traced(given) and not np.isfinite(given).all():
        raise ValueError("features must be finite")
    return inputs.on_device(given, model.dtype)


def _least_squares(model: Model, policy: Policy, features: PerAction, counts: PerState) -> Learned:
    basis = jnp.where(model.live[:, None], features.data, 0)
    ahead = lax.map(lambda column: policy.average(model.lookahead(column)), basis.T).T
    roots = jnp.sqrt(counts.data)
    # The usual cutoff grows with S, and would drop a constant, which only 1 - γ holds up.
    cutoff = 4 * float(jnp.finfo(basis.dtype).eps)
    found = jnp.linalg.lstsq(
        roots[:, None] * (basis - ahead), roots * policy.average(model.payoffs()), cutoff
    )[0]
    found *= jnp.where(is_valid(model, policy), 1.0, jnp.nan)
    return Learned(matmul(basis, found), ~jnp.isfinite(found).all(), weights=found)


def _largest_value(features: PerAction, weights: PerState) -> Float[Array, ""]:
    return magnitude(matmul(features.data, weights.data))


_Carry = tuple[Float[Array, " F"], Index, Index]


class _LinearTD(Learner):
    def __init__(self, task: LearningTask) -> None:
        super().__init__(task)
        assert task.features is not None
        assert task.policy is not None
        self.features = jnp.where(self.model.live[:, None], task.features, 0).astype(float)
        self.ratios, largest = None, jnp.ones(())
        if task.behavior is not None:
            taken, tried = (
                x.weights(self.model.num_actions, float) for x in (task.policy, task.behavior)
            )
            self.ratios = jnp.where(tried > 0, taken / tried, 0)
            largest = self.ratios.max()
        self.directions = self.features
        if task.step_size is None:
            # As if the features were orthonormal, with no step overshooting its own target. With
            # one feature a state, this is the default of `td0`.
            directions = jnp.linalg.pinv(self.features).T
            self.directions = directions / (
                largest * (directions * self.features).sum(-1).max() + 1e-300
            )
        self.forgetting = forgetting(self.model) / self.features.shape[1]

    @staticmethod
    def layout(task: LearningTask) -> Layout:
        assert task.features is not None
        states, count = task.features.shape[-2:]
        return {"values": ((states,), float), "weights": ((count,), float)}

    def start(self, state: Index) -> _Carry:
        return jnp.asarray(self.task.init, float), state, jnp.int32(0)

    def step(self, carry: _Carry, draw: Draw) -> _Carry:
        (weights, state, age), world = carry, self.world
        action = world.act(self.task.behavior or self.task.policy, state, draw.action)
        move = world.move(state, action, draw.outcome)
        here, there = entry(self.features, state), entry(self.features, move.state)
        value, later = row_sums(here * weights, there * weights)
        error = td_error(value, self.model.sign * move.reward, move.discount, later)
        size = draw.step_size
        size = 1 / (1 + self.forgetting * draw.step) if size is None else size
        ratio = 1 if self.ratios is None else entry(self.ratios, state, action)
        following = world.proceed(move, age, self.task.episode_length, draw.restart)
        return weights + size * ratio * error * entry(self.directions, state), *following

    def results(self, carry: _Carry) -> Results:
        return {"values": matmul(self.features, carry[0]), "weights": carry[0]}
