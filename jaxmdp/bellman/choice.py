"""The hard and the soft maximum over actions."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.core.context import on_one_cpu
from jaxmdp.core.numerics import finite, row_sums


class Choice(NamedTuple):
    """The value of choosing well in each state, and how."""

    values: Float[Array, " S"]
    policy: Int[Array, " S"] | Float[Array, "S A"]
    """Actions, or probabilities."""
    logs: Float[Array, "S A"] | None = None
    """The logarithms of those probabilities."""

    @property
    def decision(self) -> Int[Array, " S"] | Float[Array, "S A"]:
        """The policy in the form that loses nothing: actions, or log-probabilities."""
        return self.policy if self.logs is None else self.logs


def best_actions(q: Float[Array, "S A"]) -> Choice:
    """The largest entry of each row, which is NaN if any is, and the first action that has it."""
    operands, starts = _contest(q)
    if not on_one_cpu() and q.shape[1] in (2, 4, 8, 16):
        # On a GPU, XLA gives such a row a whole warp, but a row of odd length only one thread.
        padding = (0, 0, 0), (0, 1, 0)
        operands = (
            lax.pad(operands[0], starts[0], padding),
            lax.pad(operands[1], starts[1], padding),
        )
    return Choice(*lax.reduce(operands, starts, _better, (1,)))


def leading_actions(
    q: Float[Array, "S A"],
) -> tuple[Float[Array, " S"], Int[Array, " S"], Float[Array, " S"]]:
    """`best_actions`, and how far each is ahead of the next best."""

    def better(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return *_better(a, b), lax.max(lax.min(a[0], b[0]), lax.max(a[2], b[2]))

    operands, starts = _contest(q)
    none = jnp.full_like(q, -jnp.inf)
    best, actions, second = lax.reduce((*operands, none), (*starts, starts[0]), better, (1,))
    return best, actions, best - second


def _contest(q: Float[Array, "S A"]) -> tuple[tuple[Array, Array], tuple[Any, Any]]:
    actions = lax.broadcasted_iota(jnp.int32, q.shape, 1)
    return (q, actions), (q.dtype.type(-jnp.inf), jnp.int32(q.shape[1] - 1))


def _better(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, Array]:
    first_wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return lax.max(a[0], b[0]), lax.select(first_wins, a[1], b[1])


def soft_actions(
    q: Float[Array, "S A"], temperature: Float[Array, ""], terminal: Bool[Array, " S"] | None
) -> Choice:
    """τ log Σ exp(q / τ), and the softmax. A terminal state earns no entropy."""
    best = best_actions(q).values
    scores = (q - finite(best)[:, None]) / temperature
    weights = jnp.exp(scores)
    (total,) = row_sums(weights)
    log_total = jnp.log(total)
    bonus = log_total if terminal is None else jnp.where(terminal, 0, log_total)
    return Choice(best + temperature * bonus, weights / total[:, None], scores - log_total[:, None])
