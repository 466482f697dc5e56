"""Transitions stored as a full [S, A, S] array."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxmdp.core.blocks import map_flagged
from jaxmdp.core.context import on_one_cpu
from jaxmdp.core.numerics import (
    add_up,
    finite,
    is_stale_remainder,
    join,
    matmul,
    row_sums,
    sum_dense_rows,
    take,
    with_product_rule,
)
from jaxmdp.core.pytrees import array, pytree
from jaxmdp.core.tables import entry
from jaxmdp.linear.dense import DenseChain
from jaxmdp.models.distributions import (
    apply_row_scale,
    measure_rows,
    scale_rows,
    summing_slack,
    support_range,
    unscale_tangent,
    widened_slack,
)
from jaxmdp.models.drift import Drift, DriftSums, grid_unit
from jaxmdp.models.policy import (
    Deterministic,
    Policy,
    exact_mass,
    mixed_rounding,
    rescaling,
    select_row_scale,
)
from jaxmdp.models.rows import Rows, Successors
from jaxmdp.models.transitions import Skips

# A member with more states and probabilities than these is read row by row, as needed.
_LARGE_STATES, _LARGE_SIZE = 128, 2**18
# One running sum waits on each addition; this many at once keep up with memory.
_STREAMS = 8
# On an accelerator, a mixture of up to this many actions is one fused sum instead of a loop.
_MAX_UNROLLED_ACTIONS = 16
# From this many members per transition array, a matrix product pays for a float64 copy of it.
_MIN_PRODUCT_COLUMNS = 8

type _Tables = tuple[Float[Array, "S A S"], Float[Array, "S A S"] | None]


@pytree
class Dense:
    """`Transitions` in one array."""

    probs: Float[Array, "*batch S A S"] = array(rank=3)
    remainder: Float[Array, "*batch S A S"] | None = array(rank=3)
    """What rounding to float32 left out of `probs`."""
    leak: Float[Array, "*batch S A"] = array(rank=2)
    slack: Float[Array, "*batch"] = array(rank=0)
    first_state: Int[Array, "*batch"] | None = array(rank=0)
    """If set, `probs` holds the states of all members end to end, and each member's start here."""
    row_scale: Float[Array, "*batch S A"] | None = array(rank=2, default=None)

    kind = "dense"

    @classmethod
    def measured(
        cls, probs: Array, remainder: Array | None, given_roundoff: float, verify: bool = False
    ) -> "Dense":
        """Measure each row, in one pass. With `verify`, a stale remainder invalidates its row."""
        usable = True if remainder is None or not verify else ~is_stale_remainder(probs, remainder)
        is_large = _is_large(*probs.shape[-3:-1])
        leak, slack = measure_rows(
            probs, remainder, given_roundoff, 2, is_large, sum_dense_rows, usable
        )
        return cls(probs, remainder, leak, slack, None)

    @property
    def skips(self) -> Skips:
        """Rows, if they are long enough to be worth picking out."""
        return "rows" if _is_large(*self.leak.shape[-2:]) else None

    @property
    def size(self) -> int:
        """The number of probabilities in one member."""
        return math.prod(self.leak.shape[-2:]) * self.probs.shape[-1]

    @property
    def scratch(self) -> int:
        """A few chains, and a few tables."""
        states, actions = self.leak.shape[-2:]
        return max(self.size, 3 * states**2) + 8 * states * (actions + 3)

    @property
    def step_cost(self) -> int:
        """The time of a step, in sweeps, which read half as many bytes from a nearer cache."""
        states, actions = self.leak.shape[-2:]
        return 4 * actions + (8 if states > 32 else 0)

    def as_given(self, with_actions: bool) -> Array:
        """The array."""
        return self.probs if with_actions else self.probs[..., 0, :]

    def in_place(self) -> "Dense":
        """The same batch, with large members left where they are."""
        *batch, states, actions, _ = self.probs.shape
        if states <= _LARGE_STATES or not (self.skips or math.prod(batch) < 16):
            return self
        probs, remainder = jax.tree.map(lambda x: x.reshape(-1, actions, states), self._tables)
        starts = states * jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch)
        return Dense(probs, remainder, self.leak, self.slack, starts, self.row_scale)

    def condensed(self) -> "Dense":
        """The same transitions."""
        return self

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Σ p v'."""
        return apply_row_scale(_expect(self._differentiable_probs, values), self.row_scale)

    def expect_where(
        self, values: Float[Array, " S"], wanted: Bool[Array, "S A"]
    ) -> Float[Array, "S A"]:
        """Σ p v' for the wanted rows. A large member's are read in place and summed in float64."""
        if self.first_state is None and not self.skips:
            return self.expect(values)
        if on_one_cpu():
            return apply_row_scale(self._read_wanted(values, wanted), self.row_scale)
        read = jax.custom_batching.custom_vmap(Dense._read_wanted)
        read.def_vmap(_read_side_by_side)
        return apply_row_scale(read(self, values, wanted), self.row_scale)

    def _read_wanted(self, values: Array, wanted: Array) -> Float[Array, "S A"]:
        wide = values.astype(jnp.float64)[None]

        def products(rows: Array) -> Array:
            streams = rows.reshape(_STREAMS, -1)
            terms = (self._rows(self.probs, stream).astype(wide.dtype) * wide for stream in streams)
            return jnp.concatenate(row_sums(*terms)).astype(self.probs.dtype)

        block = _STREAMS * -(-len(values) // (_STREAMS * (4 if on_one_cpu() else 1)))
        zeros = jnp.zeros(wanted.size, self.probs.dtype)
        return map_flagged(products, wanted.ravel(), block, zeros).reshape(wanted.shape)

    def expect_in_float64(
        self, values: Float[Array, " S"], widen: bool
    ) -> tuple[Float[Array, "S A"], Float[Array, ""]]:
        """Compute Σ p v' and its slack, converting each probability as it is read."""
        if not widen:
            expected = _expect(self._own(self.probs), values)
            return apply_row_scale(expected, self.row_scale), self.slack
        expected, row_sum = _sum_widened_rows(jax.tree.map(self._own, self._tables), values)
        return expected / jnp.where(self.leak == 0, row_sum, 1), widened_slack(len(values))

    def drift(self, values: Float[Array, " S"]) -> Drift:
        """Σ p (v' - v)."""
        unit, num_actions = grid_unit(values), self.leak.shape[1]

        def sums(state_and_value: tuple[Array, Array]) -> Array:
            state, value = state_and_value
            probs = self._exact_rows(state * num_actions + jnp.arange(num_actions, dtype=jnp.int32))
            return jnp.stack(DriftSums.of(probs, (values - value)[None], unit), -1)

        states = jnp.arange(len(values), dtype=jnp.int32), values
        # A wide turn reads no more rows than a chain has.
        width = None if on_one_cpu() else max(len(values) // num_actions, 1)
        found = lax.map(sums, states, batch_size=width)
        return DriftSums(*jnp.unstack(found, axis=-1)).drift(unit, self.leak)

    def successor_range(
        self, labels: Int[Array, " S"]
    ) -> tuple[Int[Array, "S A"], Int[Array, "S A"]]:
        """The least and the greatest label among the states that each row can lead to."""
        return support_range(self._own(self.probs), labels[None, None])

    def widen(self) -> "Dense":
        """The transitions in float64, with remainders added and rounded rows rescaled."""
        probs = join(*jax.tree.map(self._own, self._tables))
        probs /= jnp.where(self.leak == 0, sum_dense_rows(probs)[0], 1)[..., None]
        return Dense(probs, None, self.leak, widened_slack(len(probs)), None)

    def follow(self, policy: Policy) -> "Dense":
        """The transitions under a policy, as those of a model with one action."""
        slack, dtype = self.slack, self.probs.dtype
        if self.skips:
            # With one action there is nothing to skip, so sums are no longer taken in float64.
            slack += 1.02 * summing_slack(len(self.leak), dtype, dtype)
        is_deterministic = isinstance(policy, Deterministic)
        tables = self._tables if is_deterministic else (self._differentiable_probs, None)
        probs, remainder = jax.tree.map(lambda table: self._mix(policy, table)[:, None], tables)
        row_scale = jax.tree.map(lambda x: x[:, None], select_row_scale(policy, self.row_scale))
        return Dense(probs, remainder, *mixed_rounding(policy, self.leak, slack), None, row_scale)

    def absorb(self, states: Bool[Array, " S"]) -> "Dense":
        """The transitions with every action of these states leading back to them."""
        rows, stay = states[:, None, None], jnp.eye(len(states), dtype=self.probs.dtype)[:, None]
        remainder = None if self.remainder is None else jnp.where(rows, 0, self.remainder)
        leak = jnp.where(states[:, None], 0, self.leak)
        row_scale = jax.tree.map(lambda x: jnp.where(states[:, None], 1, x), self.row_scale)
        probs = jnp.where(rows, stay, self.probs)
        return Dense(probs, remainder, leak, self.slack, None, row_scale)

    def chain(self, policy: Policy, scale: Float[Array, " S"], dtype: DTypeLike) -> DenseChain:
        """The chain of a policy, with each row times its scale."""
        scale = apply_row_scale(scale, select_row_scale(policy, self.row_scale))
        rows = scale_rows(self._mix(policy, self.probs), scale)
        return DenseChain(rows.astype(dtype), None, False)

    def exact_chain(self, policy: Policy, scale: Float[Array, " S"]) -> DenseChain:
        """The same in float64, with remainders added and rounded rows rescaled."""
        policy = policy.exact()
        rows = scale_rows(join(*jax.tree.map(lambda x: self._mix(policy, x), self._tables)), scale)
        mass = scale * exact_mass(policy, self.leak, self.probs.dtype)
        return DenseChain(rows, rescaling(mass, matmul(rows, jnp.ones_like(mass))), False)

    def rows(self) -> Rows:
        """Lists that hold every state."""

        def read(state: Array, *action: Array) -> Successors:
            place = state if self.first_state is None else self.first_state + state
            probs = entry(self.probs, place, *action)
            if self.row_scale is not None:
                probs *= entry(self.row_scale, state, *action)[..., None]
            return lax.broadcasted_iota(jnp.int32, probs.shape, probs.ndim - 1), probs

        return Rows(read, len(self.leak), self.leak.shape[1])

    @property
    def _tables(self) -> tuple[Array, Array | None]:
        return self.probs, self.remainder

    @property
    def _differentiable_probs(self) -> Float[Array, "S A S"]:
        # Only solvers, which are not differentiated, use `first_state`.
        if self.row_scale is None or self.first_state is not None:
            return self.probs
        return unscale_tangent(self.probs, self.row_scale)

    def _rows(self, table: Array, rows: Int[Array, " k"]) -> Float[Array, "k S"]:
        """Rows of this member, numbered as in a flattened [S, A] table."""
        if self.first_state is not None:
            rows += self.first_state * table.shape[1]
        return take(table.reshape(-1, table.shape[2]), rows)

    def _own(self, table: Array) -> Float[Array, "S A S"]:
        """This member's part of a table."""
        if self.first_state is None:
            return table
        return lax.dynamic_slice_in_dim(table, self.first_state, len(self.leak))

    def _exact_rows(self, rows: Int[Array, " k"]) -> Float[Array, "k S"]:
        return join(*jax.tree.map(lambda table: self._rows(table, rows), self._tables))

    def _mix(self, policy: Policy, table: Array) -> Float[Array, "S S"]:
        """Each state's row under a policy."""
        num_states, num_actions = self.leak.shape
        if isinstance(policy, Deterministic):
            return self._rows(table, policy.rows(num_actions))
        firsts = num_actions * jnp.arange(num_states, dtype=jnp.int32)
        weights = apply_row_scale(finite(policy.probs), self.row_scale)

        def add_action(total: Array, action: Array) -> tuple[Array, None]:
            rows = finite(self._rows(table, firsts + action)).astype(total.dtype)
            return total + weights[:, action, None] * rows, None

        if not on_one_cpu() and self.first_state is None and num_actions <= _MAX_UNROLLED_ACTIONS:
            rows = finite(table).astype(weights.dtype)
            return add_up([weights[:, a, None] * rows[:, a] for a in range(num_actions)])
        zeros = jnp.zeros_like(self._rows(table, firsts), jnp.result_type(weights))
        return lax.scan(add_action, zeros, jnp.arange(num_actions, dtype=jnp.int32))[0]


def _read_side_by_side(width: int, batched: Any, *args: Any) -> tuple[Array, bool]:
    """Members that share their transitions take one matrix product, which beats any skipping."""

    def read_all(dense: Dense, values: Array, _: Array) -> Array:
        wide = (x.astype(jnp.float64) for x in (dense._own(dense.probs), values))
        return _expect(*wide).astype(values.dtype)

    read = Dense._read_wanted if batched[0].probs or batched[0].first_state else read_all
    axes = jax.tree.map(lambda own: 0 if own else None, tuple(batched))
    return jax.vmap(read, axes, axis_size=width)(*args), True


def _sum_rows_fused(tables: _Tables, values: Float[Array, " S"]) -> tuple[Array, ...]:
    """Compute Σ p v' and Σ p in float64, in one pass."""
    probs = join(*tables)
    return sum_dense_rows(probs * values[None, None], probs)


def _sum_rows_by_product(tables: _Tables, values: Float[Array, " S"]) -> tuple[Array, ...]:
    probs = join(*tables)
    return _expect(probs, values), *row_sums(probs)


_sum_widened_rows = jax.custom_batching.custom_vmap(_sum_rows_fused)


@_sum_widened_rows.def_vmap
def _map_widened_rows(width: int, is_batched: Any, *args: Any) -> tuple[Any, tuple[bool, bool]]:
    is_shared = not is_batched[0][0] and width >= _MIN_PRODUCT_COLUMNS
    axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(is_batched))
    function = _sum_rows_by_product if is_shared else _sum_rows_fused
    return jax.vmap(function, axes, axis_size=width)(*args), (True, True)


def _is_large(states: int, actions: int) -> bool:
    return actions > 2 and states > _LARGE_STATES and states * actions * states > _LARGE_SIZE


@with_product_rule
def _expect(probs: Float[Array, "S A S"], values: Float[Array, " S"]) -> Float[Array, "S A"]:
    return matmul(probs.reshape(-1, len(values)), values).reshape(probs.shape[:2])
