"""How the values respond to each number in a model."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmdp.analysis.visits import read_followed, read_weights, total_visits
from jaxmdp.core import inputs
from jaxmdp.core.numerics import finite, take
from jaxmdp.core.pytrees import PerAction, PerState, array, batch_shape, map_members, pytree
from jaxmdp.criteria.solution import Solution
from jaxmdp.engine.api import evaluate, solve
from jaxmdp.models.model import Model
from jaxmdp.models.outcomes import tabulate_transition_rewards
from jaxmdp.models.pattern import Pattern
from jaxmdp.models.processes import MDP, MRP, Data, discounts_of, unwrap, unwrap_with_rewards
from jaxmdp.models.sparse import as_given

# The most derivatives with respect to probabilities, unless the model itself holds as many.
_MOST_ENTRIES = 2**29


@pytree
class Sensitivity:
    """Derivatives for each member. Whole Jacobians have an axis of S, for V, after the batch.

    An `MRP` has no axis of actions.
    """

    rewards: Float[Array, "*batch S A"]
    """With respect to `mdp.rewards`. They are the discounted visits."""
    discount: Float[Array, "*batch"]
    solution: Solution
    """The values and the policy at which they hold."""
    _transitions: Array | None
    _uneven: Pattern | None

    @property
    def transitions(self) -> Any:
        """With respect to each probability, with the rewards fixed in the form given.

        It has the shape of the dense array or of `probs`. For uneven rows it is a SciPy array.
        """
        if self._transitions is None:
            raise ValueError(
                f"there are over {_MOST_ENTRIES:,} derivatives with respect to the transitions, "
                "too many to hold. Take fewer members at a time, or use jax.grad on the "
                "parameters that the model is built from"
            )
        return (
            self._transitions
            if self._uneven is None
            else as_given(self._uneven, self._transitions, True)
        )


def sensitivity(
    mdp: MDP | MRP,
    policy: Data | None = None,
    weights: Data | None = None,
    *,
    simplex: bool = False,
    temperature: Data | None = None,
    tol: Data | None = None,
) -> Sensitivity:
    """The derivatives of `weights @ V` with respect to the transitions, rewards and discount.

    They take one linear solve beyond that for V.

    Args:
        mdp: The model, or a batch of them.
        policy: As in `evaluate`. By default, the optimal one.
        weights: `[..., S]`. Without them, the result holds whole Jacobians.
        simplex: Differentiate along changes that keep each row's sum: an entry gains mass, which
            the whole row gives up in proportion. The effect of moving mass from one entry to
            another is the difference of their derivatives.
        temperature: As in `solve`.
        tol: As in `solve`.

    Raises:
        ValueError: If whole Jacobians would hold over 2²⁹ numbers, or as in `occupancy`.
        SolveError: As in `solve`.
    """
    model, whole = unwrap(mdp), weights is None
    if weights is None:
        _check_jacobians(model, ())
        starts = PerAction(jnp.eye(model.num_states, dtype=model.dtype))
    else:
        starts = PerAction(read_weights(weights, "weights", model)[..., None, :])
    if policy is None and isinstance(mdp, MDP):
        solution = solve(mdp, temperature=temperature, tol=tol)
        policy = solution.policy
    else:
        solution = evaluate(mdp, policy, temperature=temperature, tol=tol)
    batch = inputs.broadcast_batches(model=solution.status.shape, weights=batch_shape(starts))
    if whole:
        _check_jacobians(model, batch)
    followed = read_followed(mdp, policy, "sensitivity")[1]
    visits = _Visits(total_visits(model, followed, starts, discounts_of(mdp).one))
    held = max(_MOST_ENTRIES, *(leaf.size for leaf in jax.tree.leaves(model.transitions)))
    fits = math.prod(batch) * model.transitions.size <= held
    derive = _Derivation(whole, bool(simplex), isinstance(mdp, MDP), fits)
    model = unwrap_with_rewards(mdp)
    rewards, discount, *by_entry = map_members(derive, model, PerState(solution.values), visits)
    return Sensitivity(rewards, discount, solution, *by_entry)


def _check_jacobians(model: Model, batch: tuple[int, ...]) -> None:
    count = math.prod(batch or batch_shape(model)) * model.num_states * model.transitions.size
    if count > _MOST_ENTRIES:
        raise ValueError(
            f"whole Jacobians would hold {count:,} numbers, above the limit of {_MOST_ENTRIES:,}. "
            "Pass weights, such as a start distribution, for the derivatives of weights @ V"
        )


@pytree
class _Visits:
    data: Float[Array, "*batch K S A"] = array(rank=3)


@dataclasses.dataclass(frozen=True)
class _Derivation:
    """Each derivative is the visits times that of one backup."""

    whole: bool
    simplex: bool
    with_actions: bool
    with_transitions: bool

    def __call__(self, model: Model, values: PerState, visits: _Visits) -> Any:
        def derive(visits: Float[Array, "S A"]) -> Any:
            visits = jnp.where(jnp.isnan(values.data[0]), jnp.nan, visits)
            rewards = visits if self.with_actions else visits[:, 0]
            by_entry = self._by_entry(model, values.data, visits, expected)
            return rewards, (visits * expected).sum(), *by_entry

        expected = jnp.where(model.active, finite(model.transitions.expect(values.data)), 0)
        return jax.vmap(derive)(visits.data) if self.whole else derive(visits.data[0])

    def _by_entry(
        self, model: Model, values: Array, visits: Array, expected: Array
    ) -> tuple[Array | None, Pattern | None]:
        if not self.with_transitions:
            return None, None
        pattern, probs = model.transitions.rows().whole()
        gains = take(values, pattern.next_states)
        gains, mean_gain = model.discount * gains, model.discount * expected
        if (rewards := tabulate_transition_rewards(model)) is not None:
            gains += finite(rewards)
            mean_gain += pattern.row_sums(finite(probs) * finite(rewards))[0]
        if self.simplex:
            if model.substochastic:
                mass = model.transitions.expect(jnp.ones_like(values))
                mean_gain /= jnp.where(mass > 0, mass, 1)
            gains -= pattern.spread(mean_gain)[..., None]
        entries = pattern.spread(visits)[..., None] * gains
        if pattern.owners is not None:
            # The places that pad a list are no entries of the user's matrix.
            return jnp.where(probs == 0, 0, entries), pattern
        return entries if self.with_actions else entries[:, 0], None
