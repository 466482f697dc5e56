"""Calling a Triton kernel from code that is written for one member and mapped by `vmap`."""

import concurrent.futures
import dataclasses
import functools
import importlib
import importlib.util
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp.core.machine import find_device

# One [S, S] matrix must fit in the registers of a program.
MAX_STATES = 128
# By block size. Each warp covers eight rows of a tile; a large matrix product needs four warps.
_WARP_COUNTS = {16: 1, 32: 2, 64: 4, 128: 16}
_THREADS_PER_ROW, _BYTES_PER_LOAD = 4, 16

type Operands = Sequence[Array | None]
type OutputTypes = tuple[jax.ShapeDtypeStruct, ...]


class KernelError(RuntimeError):
    """A kernel cannot be built or launched."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A Triton function, with its compile-time constants and the types of one member's outputs.

    The function takes a pointer to each member's index into the first operand, then a pointer to
    each operand and output. Only the first operand, the matrix, can be shared between members.
    """

    module_name: str
    function_name: str
    output_types: OutputTypes
    constants: tuple[tuple[str, int], ...]
    warp_count: int

    @classmethod
    def for_matrix(
        cls,
        name: str,
        matrix: Array,
        output_types: OutputTypes,
        min_warp_count: int = 1,
        **constants: int,
    ) -> "Kernel":
        """Configure the kernel `module.function` for the row length and dtype of `matrix`."""
        state_count = matrix.shape[-1]
        block_size = get_block_size(state_count)
        load_width = math.gcd(state_count, _BYTES_PER_LOAD // matrix.dtype.itemsize)
        constants |= {
            "STATE_COUNT": state_count,
            "BLOCK_SIZE": block_size,
            "CHUNK_SIZE": _THREADS_PER_ROW * load_width,
        }
        module_name, function_name = name.split(".")
        warp_count = max(_WARP_COUNTS[block_size], min_warp_count)
        return cls(module_name, function_name, output_types, tuple(constants.items()), warp_count)

    def load_function(self) -> Any:
        """Import the Triton function."""
        module = importlib.import_module(f"{__package__}.{self.module_name}")
        return getattr(module, self.function_name)


def get_block_size(state_count: int) -> int:
    """Return the padded state count: a power of two that tensor cores accept."""
    return max(1 << (state_count - 1).bit_length(), 16)


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Runs kernels on a CUDA device."""

    compute_capability: int | None = None
    """The architecture to compile for; by default that of the first device."""

    def run(self, kernel: Kernel, *operands: Array | None) -> list[Array]:
        """Run one member's program. Under `vmap`, all members share one launch.

        Raises:
            KernelError: While tracing, if the kernel cannot be built or launched.
        """
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        self.check_kernel(kernel, types)
        return self._run_batch(kernel, 0, *operands)

    def check_kernel(self, kernel: Kernel, operand_types: tuple[Any, ...]) -> None:
        """Run the kernel once on zeros, since a failure inside a compiled solve is fatal."""
        _check_kernel(self, kernel, operand_types)

    def launch(self, kernel: Kernel, output_types: OutputTypes, operands: Operands) -> list[Array]:
        """Launch one program for each row of the outputs."""
        return list(
            _import_jax_triton().triton_call(
                *operands,
                kernel=kernel.load_function(),
                out_type=output_types,
                grid=output_types[0].shape[0],
                num_warps=kernel.warp_count,
                num_stages=1,
                compute_capability=self.compute_capability,
                backend_options={"enable_fp_fusion": True},
                **dict(kernel.constants),
            )
        )

    def _run_batch(self, kernel: Kernel, batch_rank: int, *operands: Array | None) -> list[Array]:
        """Run operands that have `batch_rank` leading axes, each of the batch's length or of 1."""

        @jax.custom_batching.custom_vmap
        def run(matrix: Array, *others: Array | None) -> list[Array]:
            shapes = [x.shape[:batch_rank] for x in jax.tree.leaves((matrix, others))]
            batch_shape = np.broadcast_shapes(*shapes)
            member_count = math.prod(batch_shape)

            def flatten_batch(x: Array) -> Array:
                member_shape = x.shape[batch_rank:]
                return jnp.broadcast_to(x, batch_shape + member_shape).reshape(member_count, -1)

            indices = jnp.arange(math.prod(shapes[0]), dtype=jnp.int32).reshape(shapes[0])
            indices, others = jax.tree.map(flatten_batch, (indices, others))
            types = tuple(x.update(shape=(member_count, *x.shape)) for x in kernel.output_types)
            outputs = self.launch(kernel, types, [indices, matrix, *others])
            return [x.reshape(batch_shape + x.shape[1:]) for x in outputs]

        @run.def_vmap
        def run_mapped(_: int, is_batched: Any, *arrays: Any) -> tuple[list[Array], list[bool]]:
            arrays = jax.tree.map(lambda b, x: x if b else x[None], tuple(is_batched), arrays)
            outputs = self._run_batch(kernel, batch_rank + 1, *arrays)
            return outputs, [True] * len(outputs)

        return run(*operands)


@functools.cache
def find_launcher() -> Launcher | None:
    """Return a launcher if the `triton` extra is installed and this process has a CUDA device."""
    is_installed = all(map(importlib.util.find_spec, ("jax_triton", "triton")))
    return Launcher() if is_installed and find_device("cuda") is not None else None


_has_warned = False


def warn_about_failure(error: KernelError) -> None:
    """Report the first kernel failure of this process."""
    global _has_warned
    if not _has_warned:
        _has_warned = True
        message = f"{error}. Solving without fused kernels, which is slower but as accurate"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _check_kernel(launcher: Launcher, kernel: Kernel, operand_types: tuple[Any, ...]) -> None:
    def run_on_zeros() -> None:
        with jax.enable_x64(True), jax.default_device(find_device("cuda")):
            zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), operand_types)
            run = functools.partial(launcher._run_batch, kernel, 0)
            jax.block_until_ready(jax.jit(run)(*zeros))

    # A new thread is outside the caller's trace.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(run_on_zeros).exception()
    if error is not None:
        raise KernelError(f"the Triton kernel {kernel.function_name} failed: {error!r}") from error


@functools.cache
def _import_jax_triton() -> Any:
    import triton.backends.nvidia.driver as nvidia_driver
    from jax.interpreters import partial_eval

    # jax-triton imports this constant without using it here, and Triton 3.6 lacks it.
    vars(nvidia_driver).setdefault("TMA_TF32", 0)
    import jax_triton

    # jax-triton 0.4.1 registers a rule with the signature of JAX 0.11. The default rule suffices.
    partial_eval.dce_rules.pop(jax_triton.triton_lib.triton_kernel_call_p, None)
    return jax_triton
