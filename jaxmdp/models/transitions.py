"""What the rest of the library needs from a way of storing transitions."""

from typing import Any, Literal, Protocol, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxmdp.linear.chain import Chain
from jaxmdp.models.drift import Drift
from jaxmdp.models.policy import Policy
from jaxmdp.models.rows import Rows

Skips = Literal["rows", "states"] | None

_LARGE = 2**20


class Transitions(Protocol):
    """A batched pytree of transition probabilities, with methods written for one member."""

    @property
    def kind(self) -> str:
        """The storage, in a word."""
        ...

    @property
    def size(self) -> int:
        """The number of probabilities in one member."""
        ...

    @property
    def scratch(self) -> int:
        """About how many numbers a solve of one member holds at once."""
        ...

    @property
    def leak(self) -> Float[Array, "*batch S A"]:
        """The mass that each row lacks: see `measure_rows`."""
        ...

    @property
    def row_scale(self) -> Float[Array, "*batch S A"] | None:
        """The factors that normalize the stored rows. Every method but `as_given` applies them."""
        ...

    @property
    def slack(self) -> Float[Array, "*batch"]:
        """A bound on the error of `expect_where` per unit of max |v|."""
        ...

    @property
    def step_cost(self) -> int:
        """About how many sweeps of a chain take as long as a backup and building that chain."""
        ...

    def as_given(self, with_actions: bool) -> Any:
        """The whole batch in a form that users pass, for an `MDP` or for an `MRP`."""
        ...

    def in_place(self) -> Self:
        """The same batch, arranged so that picking a member copies nothing large."""
        ...

    def condensed(self) -> Self:
        """The form that is fastest for solvers. It has no derivatives, and no exact `drift`."""
        ...

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Σ p v'. It is differentiable, and a broken row spoils no other entry's derivative."""
        ...

    @property
    def skips(self) -> Skips:
        """What a backup gains by leaving out: rows, through `expect_where`, or whole states."""
        ...

    def expect_where(
        self, values: Float[Array, " S"], wanted: Bool[Array, "S A"]
    ) -> Float[Array, "S A"]:
        """The solver's `expect`, for the wanted rows. The other entries may hold anything."""
        ...

    def expect_in_float64(
        self, values: Float[Array, " S"], widen: bool
    ) -> tuple[Float[Array, "S A"], Float[Array, ""]]:
        """Compute Σ p v' and its slack, with `widen` as in `self.widen()`, but without a copy."""
        ...

    def drift(self, values: Float[Array, " S"]) -> Drift:
        """The slow and accurate counterpart of `expect`."""
        ...

    def successor_range(
        self, labels: Int[Array, " S"]
    ) -> tuple[Int[Array, "S A"], Int[Array, "S A"]]:
        """The least and the greatest label among the states that each row can lead to."""
        ...

    def widen(self) -> Self:
        """The transitions in float64, with remainders added and rounded rows rescaled."""
        ...

    def follow(self, policy: Policy) -> Self:
        """The transitions under a policy, as those of a model with one action."""
        ...

    def absorb(self, states: Bool[Array, " S"]) -> Self:
        """The transitions with every action of these states leading back to them."""
        ...

    def chain(self, policy: Policy, scale: Float[Array, " S"], dtype: DTypeLike) -> Chain:
        """The chain of a policy, with each row times its scale."""
        ...

    def exact_chain(self, policy: Policy, scale: Float[Array, " S"]) -> Chain:
        """The same in float64, with remainders added and rounded rows rescaled."""
        ...

    def rows(self) -> Rows:
        """A way to read one state, or one row, at the cost of its own entries."""
        ...


def skips_in_lists(transitions: Transitions) -> Skips:
    """Whole states, in a large model with enough actions to leave out."""
    return "states" if transitions.leak.shape[-1] > 2 and transitions.size >= _LARGE else None


def expect_lists_in_float64(
    transitions: Transitions, values: Float[Array, " S"], widen: bool
) -> tuple[Float[Array, "S A"], Float[Array, ""]]:
    """Implement `expect_in_float64` for a storage whose widening XLA fuses into the product."""
    source = transitions.widen() if widen else transitions.condensed()
    return source.expect_where(values, jnp.ones(source.leak.shape, bool)), source.slack


def keeps_label(transitions: Transitions, labels: Int[Array, " S"]) -> Bool[Array, "S A"]:
    """The rows that lead only to states with the label of their own state."""
    lowest, highest = transitions.successor_range(labels)
    return (lowest == labels[:, None]) & (highest == labels[:, None])
