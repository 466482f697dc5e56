"""The error bound that one backup proves. docs/bounds.md has the proof."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxmdp.bellman.frame import Frame, relative_error
from jaxmdp.core.numerics import ROUNDOFF_64, extremes, join, pair_error, roundoff
from jaxmdp.core.pytrees import pytree
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Policy, Stochastic


@pytree
class Contraction:
    """Limits on one minus the discounted mass of any row, and on the rounding of a backup."""

    least: Float[Array, ""]
    most: Float[Array, ""]
    uniform: Bool[Array, ""]
    slack: Float[Array, ""]


@pytree
class Certificate:
    """Where the exact values lie, as seen from one backup. All in float64."""

    lowest: Float[Array, ""]
    highest: Float[Array, ""]
    """The extremes of the residual."""
    shift: Float[Array, ""]
    """The constant that turns the backed-up values into the best estimate."""
    sure_shift: Float[Array, ""]
    """The part of it that is certain not to overshoot."""
    largest: Float[Array, ""]
    """The estimate's largest magnitude."""
    iteration: Float[Array, ""]
    """The part of the bound that more steps would shrink."""
    rounding: Float[Array, ""]
    """The part that a new frame would shrink."""
    floor: Float[Array, ""]
    """The part that nothing shrinks."""

    @property
    def bound(self) -> Float[Array, ""]:
        """A bound on the distance from the estimate to the exact values."""
        return self.iteration + self.rounding + self.floor

    def with_shift(self, shift: Float[Array, ""]) -> "Certificate":
        """Return the certificate of the estimate that has another constant added."""
        # The factor covers the rounding of the larger estimate.
        iteration = self.iteration + (1 + 2**-20) * jnp.abs(shift - self.shift)
        return dataclasses.replace(self, shift=shift, iteration=iteration)


def contraction(model: Model, policy: Policy | None, slack: Float[Array, ""]) -> Contraction:
    """How strongly the model's Bellman operator contracts, under a policy if one is given."""
    discount = join(model.discount, model.discount_remainder)
    lowest, highest = model.leak_range.astype(jnp.float64)
    if isinstance(policy, Stochastic):
        low, high = extremes(jnp.where(model.live, policy.leak, 0))
        lowest, highest = lowest + jnp.minimum(low, 0), highest + jnp.maximum(high, 0)
    leaky = (lowest != 0) | (highest != 0)
    summing = 2 * (model.num_states + model.num_actions) * ROUNDOFF_64
    doubt = jnp.where(leaky, summing, 0) + 3 * pair_error(model.dtype)
    # The leaks are rounded, and so are their means under a policy.
    lowest, highest = lowest - 1e-4 * jnp.abs(lowest), highest + 1e-4 * jnp.abs(highest)
    ends = ~model.live.all()
    least = jnp.minimum(1 - discount + discount * lowest - doubt, 1)
    most = jnp.where(ends, 1, jnp.minimum(1 - discount + discount * highest + doubt, 1))
    return Contraction(least, most, ~(leaky | ends), slack.astype(jnp.float64))


def certify(
    limits: Contraction, frame: Frame, values: Float[Array, " S"], improved: Float[Array, " S"]
) -> Certificate:
    """Bound the exact values, given `improved`, the Bellman operator's image of `values`."""
    dtype = values.dtype
    unit, relative = roundoff(dtype), relative_error(dtype)
    vectors = improved - values, values, frame.anchor + improved
    ranges = extremes(*(x.astype(frame.anchor.dtype) for x in vectors))
    lowest, highest, *ends = (x.astype(jnp.float64) for x in ranges)
    size, step = jnp.maximum(-ends[0], ends[1]), jnp.maximum(-lowest, highest)

    # The exact values lie between `improved + lower` and `improved + upper`.
    far, near = 1 / limits.least - 1, 1 / limits.most - 1
    lower = lowest * jnp.where(lowest < 0, far, near)
    upper = highest * jnp.where(highest > 0, far, near)
    shift = (lower + upper) / 2
    largest = jnp.maximum(-ends[2] - frame.level - shift, ends[3] + frame.level + shift)

    backup_error = (limits.slack + 2 * relative + 6 * unit) * size
    backup_error += (relative + 3 * unit + 12 * ROUNDOFF_64) * step
    parts = jnp.maximum(-ends[2], ends[3]) + jnp.abs(frame.level)
    final_sum = unit * largest + 4 * (ROUNDOFF_64 + unit**2) * parts
    underflow = jnp.where(size + step + parts > 0, (len(values) + 8) * jnp.finfo(dtype).tiny, 0)
    # The margin covers rounding in these lines, and in storing the bound.
    margin = 1 + 2**-20
    return Certificate(
        lowest=lowest,
        highest=highest,
        shift=shift,
        sure_shift=jnp.clip(0, lower, upper),
        largest=largest,
        iteration=margin * (upper - lower) / 2,
        rounding=margin * backup_error / limits.least,
        floor=margin * (final_sum + (frame.error + underflow) / limits.least),
    )


def estimate(
    frame: Frame, improved: Float[Array, " S"], certificate: Certificate
) -> Float[Array, " S"]:
    """The values that the certificate is about."""
    total = frame.anchor + improved.astype(jnp.float64) + (frame.level + certificate.shift)
    return total.astype(improved.dtype)
