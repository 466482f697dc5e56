"""The JAX side of the fused kernels, which hold one small member in one GPU program."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmdp.bellman.problem import Problem
from jaxmdp.kernels.launcher import Kernel, Launcher, get_block_size
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.dense import DenseChain
from jaxmdp.models.model import Model
from jaxmdp.proposers.base import (
    Proposal,
    ResidualTarget,
    estimate_dense_scratch,
    estimate_table_scratch,
    to_dense,
)

# A program loads at most this many bytes of transitions before it uses the first.
_UNROLLED_BYTES = 2**15
# The float64 transitions that one warp, and one program, can hold in registers.
_REGISTER_ENTRIES_PER_WARP, _REGISTER_ENTRIES = 2**11, 2**14


@dataclasses.dataclass(frozen=True)
class FusedProposer:
    """A `Proposer` that runs each member's whole Newton iteration in one program."""

    launcher: Launcher
    is_substochastic: bool

    description = "fused Triton kernel"

    def estimate_scratch(self, model: Model) -> int:
        """Count the tables, and the dense copy of a sparse member."""
        return estimate_table_scratch(model) + estimate_dense_scratch(model)

    def propose_values(self, problem: Problem, target: ResidualTarget) -> Proposal:
        """Run the kernel."""
        transitions = to_dense(problem.transitions)
        state_count, action_count = problem.rewards.shape
        tile_bytes = get_block_size(state_count) ** 2 * transitions.probs.dtype.itemsize
        count_type = jax.ShapeDtypeStruct((), jnp.int32)
        kernel = Kernel.for_matrix(
            "discounted.solve_discounted",
            transitions.probs,
            (jax.ShapeDtypeStruct((state_count,), jnp.float64), count_type, count_type),
            ACTION_COUNT=action_count,
            UNROLL=math.gcd(action_count, min(max(_UNROLLED_BYTES // tile_bytes, 1), 4)),
            IS_SOFT=problem.temperature is not None,
            IS_SUBSTOCHASTIC=self.is_substochastic or problem.terminal is not None,
        )
        temperature = 0.0 if problem.temperature is None else problem.temperature
        parameters = problem.gap, problem.shift_invariant, *target, temperature
        values, step_count, has_converged = self.launcher.run(
            kernel,
            transitions.probs,
            transitions.leak,
            problem.rewards,
            None if problem.terminal is None else problem.terminal.astype(jnp.int32),
            jnp.stack([jnp.float64(parameter) for parameter in parameters]),
        )
        return Proposal(values, step_count, has_converged != 0)


def propose_linear_solutions(
    launcher: Launcher,
    chain: Chain,
    right_sides: Float[Array, "K S"],
    target_residuals: Float[Array, " K"],
    transposed: bool,
) -> Float[Array, "K S"]:
    """Propose the float64 solution of x = b + M x, or of its transpose, for each right side b."""
    state_count = right_sides.shape[-1]
    if isinstance(chain, DenseChain):
        matrix = chain.to_matrix()
    else:
        matrix = chain.apply(jnp.eye(state_count)).T
    output_types = (jax.ShapeDtypeStruct((state_count,), jnp.float64),)
    kernel = Kernel.for_matrix("linear.solve_linear", matrix, output_types, TRANSPOSE=transposed)
    return jax.vmap(lambda *operands: launcher.run(kernel, matrix, *operands)[0])(
        right_sides, target_residuals
    )


def propose_stage_values(
    launcher: Launcher, problem: Problem, final_values: Float[Array, " S"], stage_count: int
) -> Float[Array, "H+1 S"]:
    """Propose the values of every stage of a float64 problem that does not vary in time."""
    probs = to_dense(problem.transitions).probs
    state_count, action_count = problem.rewards.shape
    entry_count = get_block_size(state_count) ** 2 * action_count
    warp_count = -(-min(entry_count, _REGISTER_ENTRIES) // _REGISTER_ENTRIES_PER_WARP)
    kernel = Kernel.for_matrix(
        "horizon.solve_stages",
        probs,
        (jax.ShapeDtypeStruct((stage_count + 1, state_count), jnp.float64),),
        min_warp_count=1 << (warp_count - 1).bit_length(),
        ACTION_COUNT=action_count,
        STAGE_COUNT=stage_count,
        FITS_IN_REGISTERS=entry_count <= _REGISTER_ENTRIES,
    )
    operands = probs, problem.rewards, problem.discounts, final_values, problem.temperature
    return launcher.run(kernel, *operands)[0]
