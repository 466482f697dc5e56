"""Transitions stored as lists of successors."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxmdp.core.blocks import block_size, map_blocks
from jaxmdp.core.inputs import is_traced, join_on_host
from jaxmdp.core.numerics import finite, is_stale_remainder, join, roundoff, take, with_product_rule
from jaxmdp.core.pytrees import PerTransition, array, pytree, vectorize
from jaxmdp.core.tables import entry
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.sparse import gather_sums
from jaxmdp.models.distributions import (
    apply_row_scale,
    measure_rows,
    scale_rows,
    support_range,
    unscale_tangent,
    widened_slack,
)
from jaxmdp.models.drift import Drift, DriftSums, grid_unit
from jaxmdp.models.layouts import Diagonals, Merged, lay_out
from jaxmdp.models.pattern import Pattern
from jaxmdp.models.policy import (
    Deterministic,
    Policy,
    exact_mass,
    mixed_rounding,
    rescaling,
    select_row_scale,
)
from jaxmdp.models.rows import Rows, Successors
from jaxmdp.models.sparse import Sparse, as_given
from jaxmdp.models.transitions import Skips, expect_lists_in_float64, skips_in_lists


@pytree
class Listed:
    """`Transitions` as a probability for each entry of a `Pattern`."""

    pattern: Pattern
    probs: Float[Array, "*batch S+T A K"] = array(rank=3)
    remainder: Float[Array, "*batch S+T A K"] | None = array(rank=3)
    """What rounding to float32 left out of `probs`."""
    leak: Float[Array, "*batch S A"] = array(rank=2)
    slack: Float[Array, "*batch"] = array(rank=0)
    layout: Merged | Diagonals | None = None
    row_scale: Float[Array, "*batch S A"] | None = array(rank=2, default=None)

    kind = "sparse"

    @classmethod
    def measured(
        cls,
        pattern: Pattern,
        probs: Array,
        remainder: Array | None,
        given_roundoff: float,
        verify: bool = False,
    ) -> "Listed":
        """Measure each row, in one pass. A successor that does not exist spoils its row.

        With `verify`, so does a stale remainder, or an entry outside the pattern's structure.
        """

        def measure(pattern: Pattern, probs: PerTransition) -> tuple[Array, Array]:
            exists = (pattern.next_states >= 0) & (pattern.next_states < pattern.num_states)
            tables = probs.value, probs.remainder
            if verify:
                exists &= (probs.value == 0) | pattern.fits_structure()
                if probs.remainder is not None:
                    exists &= ~is_stale_remainder(probs.value, probs.remainder)
            return measure_rows(*tables, given_roundoff, 2, True, pattern.row_sums, exists)

        leak, slack = vectorize(measure, pattern, PerTransition(probs, remainder))
        if (layout := lay_out(pattern, probs)) is not None:
            slack += 1.02 * roundoff(probs.dtype)
        return cls(pattern, probs, remainder, leak, slack, layout)

    @property
    def size(self) -> int:
        """The number of probabilities in one member."""
        return math.prod(self.probs.shape[-3:])

    @property
    def scratch(self) -> int:
        """A few tables, and the blocks of a band."""
        (states, actions), band = self.leak.shape[-2:], self.pattern.band
        blocks = 0 if band is None else 12 * max(band.lower, band.upper)
        return 2 * self.size + states * (8 * (actions + 3) + blocks)

    @property
    def skips(self) -> Skips:
        """Whole states, if rows are long. Finding a short one takes as long as reading many."""
        is_long = self.probs.shape[-1] > 16 and self.pattern.owners is None
        return skips_in_lists(self) if is_long else None

    @property
    def step_cost(self) -> int:
        """The time of a step, in sweeps."""
        return 3 * self.leak.shape[-1] // 2 + 6

    def as_given(self, with_actions: bool) -> Sparse | Any:
        """A `Sparse`, or a SciPy matrix if the rows are too uneven for one."""
        probs: Any = self.probs
        if self.pattern.owners is not None and self.remainder is not None and not is_traced(self):
            probs = join_on_host(self.probs, self.remainder)
        return as_given(self.pattern, probs, with_actions)

    def in_place(self) -> "Listed":
        """The same batch. Copying a member costs less than one backup of it."""
        return self

    def condensed(self) -> "Listed":
        """The lists with their tails merged."""
        if not isinstance(self.layout, Merged):
            return self
        pattern = self.pattern.with_lists(self.layout.next_states, self.pattern.owners)
        return Listed(pattern, self.layout.probs, None, self.leak, self.slack, None, self.row_scale)

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Σ p v'."""
        sums = expect_lists(self._differentiable_probs, values, self.pattern.next_states)
        return apply_row_scale(self.pattern.fold(sums), self.row_scale)

    def expect_where(
        self, values: Float[Array, " S"], wanted: Bool[Array, "S A"]
    ) -> Float[Array, "S A"]:
        """Σ p v' for every row, summed in float64."""
        if not isinstance(self.layout, Diagonals):
            return self.expect(values.astype(jnp.float64)).astype(values.dtype)
        expected = self.layout.expect(values.astype(jnp.float64))
        return apply_row_scale(expected, self.row_scale).astype(values.dtype)

    expect_in_float64 = expect_lists_in_float64

    def drift(self, values: Float[Array, " S"]) -> Drift:
        """Σ p (v' - v)."""
        pattern, unit = self.pattern, grid_unit(values)

        def drift(leak: Array, own: Array, next_states: Array, *probs: Any) -> Drift:
            rises = take(values, next_states) - own[..., None]
            return DriftSums.of(join(*probs), rises, unit, pattern.row_sums).drift(unit, leak)

        tables = self.leak, values[:, None], pattern.next_states, self.probs, self.remainder
        entries = self.size // len(values)
        if pattern.owners is not None or len(values) <= block_size(entries):
            own = pattern.spread(jnp.broadcast_to(tables[1], self.leak.shape))
            return drift(self.leak, own, *tables[2:])
        return map_blocks(
            lambda states: drift(*jax.tree.map(lambda table: take(table, states), tables)),
            len(values),
            entries,
        )

    def successor_range(
        self, labels: Int[Array, " S"]
    ) -> tuple[Int[Array, "S A"], Int[Array, "S A"]]:
        """The least and the greatest label among the states that each row can lead to."""
        lowest, highest = support_range(self.probs, take(labels, self.pattern.next_states))
        return self.pattern.fold(lowest, "min"), self.pattern.fold(highest, "max")

    def widen(self) -> "Listed":
        """The transitions in float64, with remainders added and rounded rows rescaled."""
        pattern, probs = self.pattern, join(self.probs, self.remainder)
        probs /= pattern.spread(jnp.where(self.leak == 0, pattern.row_sums(probs)[0], 1))[..., None]
        lists = 1 if pattern.owners is None else 1 + len(pattern.owners)
        return Listed(pattern, probs, None, self.leak, widened_slack(lists * probs.shape[-1]))

    def follow(self, policy: Policy) -> "Listed":
        """The transitions under a policy, as those of a model with one action."""
        is_deterministic = isinstance(policy, Deterministic)
        table = self.probs if is_deterministic else self._differentiable_probs
        pattern, probs = self._lists(policy, table)
        keeps_remainder = self.remainder is not None and is_deterministic
        remainder = self._lists(policy, self.remainder)[1] if keeps_remainder else None
        leak, slack = mixed_rounding(policy, self.leak, self.slack)
        row_scale = jax.tree.map(lambda x: x[:, None], select_row_scale(policy, self.row_scale))
        return Listed(pattern, probs, remainder, leak, slack, None, row_scale)

    def absorb(self, states: Bool[Array, " S"]) -> "Listed":
        """The transitions with every action of these states leading back to them."""
        rows = jnp.broadcast_to(states[:, None], self.leak.shape)
        lists = self.pattern.spread(rows)[..., None]
        origin = jax.lax.broadcasted_iota(jnp.int32, self.probs.shape, 0)
        first = (origin < len(states)) & (jnp.arange(self.probs.shape[-1]) == 0)[None, None]
        next_states = jnp.where(
            lists, jnp.minimum(origin, len(states) - 1), self.pattern.next_states
        )
        return Listed(
            self.pattern.with_lists(next_states, self.pattern.owners),
            jnp.where(lists, first.astype(self.probs.dtype), self.probs),
            None if self.remainder is None else jnp.where(lists, 0, self.remainder),
            jnp.where(rows, 0, self.leak),
            self.slack,
            row_scale=jax.tree.map(lambda x: jnp.where(rows, 1, x), self.row_scale),
        )

    def chain(self, policy: Policy, scale: Float[Array, " S"], dtype: DTypeLike) -> Chain:
        """The chain of a policy, with each row times its scale."""
        pattern, probs = self._lists(policy, self.probs)
        scale = apply_row_scale(scale, select_row_scale(policy, self.row_scale))
        weights = scale_rows(probs, pattern.spread(scale[:, None])).astype(dtype)
        if isinstance(self.layout, Diagonals) and isinstance(policy, Deterministic):
            return pattern.chain(weights, self.layout.chosen(policy.actions, scale, dtype))
        return pattern.chain(weights)

    def exact_chain(self, policy: Policy, scale: Float[Array, " S"]) -> Chain:
        """The same in float64, with remainders added and rounded rows rescaled."""
        policy = policy.exact()
        pattern, probs = self._lists(policy, join(self.probs, self.remainder))
        mass = exact_mass(policy, self.leak, self.probs.dtype)
        scale *= rescaling(mass, pattern.row_sums(probs)[0][:, 0])
        return pattern.chain(scale_rows(probs, pattern.spread(scale[:, None])))

    def rows(self) -> Rows:
        """The lists in their stored order."""
        list_scale = jax.tree.map(self.pattern.spread, self.row_scale)

        def read(*index: Array) -> Successors:
            probs = entry(self.probs, *index)
            if list_scale is not None:
                probs *= entry(list_scale, *index)[..., None]
            return entry(self.pattern.next_states, *index), probs

        states, actions = self.leak.shape
        return Rows(read, states, actions, self.pattern.owners)

    @property
    def _differentiable_probs(self) -> Float[Array, "S+T A K"]:
        if self.row_scale is None:
            return self.probs
        return unscale_tangent(self.probs, self.pattern.spread(self.row_scale))

    def _lists(self, policy: Policy, table: Any) -> tuple[Pattern, Float[Array, "S+T 1 K"]]:
        """The pattern with one action that a policy gives, and a table's entries in it."""
        pattern, (states, actions) = self.pattern, self.leak.shape
        weights = policy.weights(actions, table.dtype)
        if not isinstance(policy, Deterministic):
            weights = apply_row_scale(weights, self.row_scale)
        weighted = pattern.spread(weights)[..., None] * finite(table)
        owners = None if pattern.owners is None else pattern.owners // actions

        def arrange(own: Array, extra: Array) -> Array:
            if isinstance(policy, Deterministic):
                own = take(own.reshape(-1, own.shape[-1]), policy.rows(actions))
                parts = [own] if owners is None else [own, extra[states:]]
            elif owners is None:
                return extra.reshape(states, 1, -1)
            else:
                parts = [extra[:states, 0], extra[:states, 1:], extra[states:]]
            return jnp.concatenate([part.reshape(-1, 1, own.shape[-1]) for part in parts])

        next_states, entries = arrange(*[pattern.next_states] * 2), arrange(table, weighted)
        if owners is not None and not isinstance(policy, Deterministic):
            owners = jnp.concatenate(
                [jnp.arange(states, dtype=jnp.int32).repeat(actions - 1), owners]
            )
        return pattern.with_lists(next_states, owners), entries


def expect_lists(
    probs: Float[Array, "*rows K"], values: Float[Array, " S"], next_states: Int[Array, "*rows K"]
) -> Float[Array, "*rows"]:
    """Σ p v' for each list."""
    return _expect(probs, values.astype(jnp.promote_types(probs.dtype, values.dtype)), next_states)


def _plain_sums(probs: Array, values: Array, next_states: Array) -> Array:
    return (probs.astype(values.dtype) * take(values, next_states)).sum(-1)


@functools.partial(with_product_rule, plain=_plain_sums)
def _expect(probs: Array, values: Array, next_states: Array) -> Array:
    return gather_sums(probs, next_states, values)
