"""Choosing a proposer from the storage and the shapes of a batch."""

import math

from jaxmdp.core.pytrees import batch_shape
from jaxmdp.kernels.launcher import MAX_STATES, Launcher
from jaxmdp.models.dense import Dense
from jaxmdp.models.listed import Listed
from jaxmdp.models.model import Model
from jaxmdp.proposers.base import Proposer
from jaxmdp.proposers.fused import FusedProposer
from jaxmdp.proposers.iterative import (
    IterativeProposer,
    NewtonPhase,
    Phase,
    SharedValueIterationPhase,
    SweepPhase,
    ValueIterationPhase,
)

# A sparse member is expanded only while its dense form has at most this many entries.
_MAX_EXPANDED_SIZE = 2**18
# Fewer programs than this, each reading more entries than that, cannot saturate memory.
_MIN_LONG_PROGRAMS = 32
# From this many members per transition array, a matrix product is limited by arithmetic.
_MIN_SHARING_MEMBERS = 16
# Up to this `Band.work`, reached at a half-bandwidth of about 40, direct solves beat sweeps.
_MAX_DIRECT_BAND_WORK = 2000
# A sweep over fewer entries than this takes no longer than launching it.
_LAUNCH_BOUND_ENTRIES = 2**22
_MAX_NEWTON_STEPS = 64


def _is_small(model: Model) -> bool:
    """Return whether a member is solved in dense form, by a kernel or by direct solves."""
    fits = model.num_states**2 * model.num_actions <= _MAX_EXPANDED_SIZE
    return model.num_states <= MAX_STATES and (fits or isinstance(model.transitions, Dense))


def suits_kernels(model: Model, member_count: int) -> bool:
    """Return whether one program per member can hold a member and keep the device busy."""
    is_short = model.transitions.size <= _MAX_EXPANDED_SIZE
    return _is_small(model) and (is_short or member_count >= _MIN_LONG_PROGRAMS)


def select_proposer(
    model: Model, member_count: int, has_policy: bool, launcher: Launcher | None
) -> Proposer | None:
    """Choose a proposer, or None if the solver's own loop is faster."""
    if launcher is not None and suits_kernels(model, member_count):
        return FusedProposer(launcher, model.substochastic)
    if _is_small(model) or isinstance(model.transitions, Dense):
        return IterativeProposer(_select_dense_phases(model, member_count, has_policy), True)
    if _has_cheap_direct_solve(model):
        return None
    entry_count = member_count * model.transitions.size // model.num_actions
    # On a grid, each step extends the optimal policy by a few cells.
    max_steps = 2 * math.isqrt(model.num_states) + 32
    sweep_count = 16 if entry_count <= _LAUNCH_BOUND_ENTRIES else 8
    return IterativeProposer((SweepPhase(max_steps, sweep_count),), False)


def _select_dense_phases(model: Model, member_count: int, has_policy: bool) -> tuple[Phase, ...]:
    state_count, newton = model.num_states, NewtonPhase(_MAX_NEWTON_STEPS)
    matrix_count = math.prod(batch_shape(model.transitions))
    # Each step limit is about the cost of the next method, so no choice loses more than half.
    if member_count >= _MIN_SHARING_MEMBERS * matrix_count and not has_policy:
        shared = SharedValueIterationPhase(2 * state_count, min_steps=2 * state_count)
        # Large factorizations for every member would need far more memory than the model.
        return (shared, newton) if _is_small(model) else (shared,)
    if not _is_small(model):
        return ValueIterationPhase(32, min_steps=1), SweepPhase(state_count // 32, 16), newton
    if has_policy or model.num_actions == 1:
        return (newton,)
    return ValueIterationPhase(32, min_steps=4), newton


def _has_cheap_direct_solve(model: Model) -> bool:
    if not isinstance(model.transitions, Listed):
        return False
    pattern = model.transitions.pattern
    is_deterministic = pattern.next_states.shape[-1] == 1 and pattern.owners is None
    band = pattern.band
    return is_deterministic or not (
        band is None or band.guessed or band.work > _MAX_DIRECT_BAND_WORK
    )
