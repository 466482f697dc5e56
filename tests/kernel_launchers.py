"""Ways to run or compile the Triton kernels without a GPU."""

import dataclasses
import os
import threading

import jax
import numpy as np

from jaxmdp.kernels.launcher import Launcher

# The interpreter patches Triton's modules while it runs.
_INTERPRETER_LOCK = threading.Lock()


class HostTensor:
    """A NumPy array with the part of PyTorch's interface that Triton's interpreter uses."""

    def __init__(self, array):
        self.array, self.dtype = np.ascontiguousarray(array), array.dtype

    def data_ptr(self):
        return self.array.ctypes.data


@dataclasses.dataclass(frozen=True)
class Interpreter(Launcher):
    """Runs kernels in Triton's interpreter, which must be enabled before Triton is imported."""

    def check_kernel(self, kernel, operand_types):
        os.environ["TRITON_INTERPRET"] = "1"
        from triton.runtime.interpreter import GridExecutor

        # These two methods copy PyTorch tensors to and from the host.
        GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
        GridExecutor._restore_args_dev = lambda self, *args: None

    def launch(self, kernel, output_types, operands):
        dtypes = jax.tree.map(lambda x: x.dtype, operands)

        # A callback's thread may have 64-bit types disabled, so arrays travel as 32-bit words.
        def to_words(array):
            return array.ravel().view(np.uint32)

        def interpret(words):
            inputs = jax.tree.map(lambda x, dtype: np.array(x).view(dtype), words, dtypes)
            outputs = [np.zeros(output.shape, output.dtype) for output in output_types]
            tensors = jax.tree.map(HostTensor, [*inputs, *outputs])
            with _INTERPRETER_LOCK, np.errstate(all="ignore"):
                kernel.load_function()[(len(outputs[0]),)](*tensors, **dict(kernel.constants))
            return list(map(to_words, outputs))

        word_types = [jax.eval_shape(to_words, output) for output in output_types]
        words = jax.pure_callback(interpret, word_types, jax.tree.map(to_words, operands))
        pairs = zip(words, output_types, strict=True)
        return [x.view(output.dtype).reshape(output.shape) for x, output in pairs]


@dataclasses.dataclass(frozen=True)
class CrossCompiler(Launcher):
    """Compiles kernels for `compute_capability` while a program is lowered, and runs none."""

    def check_kernel(self, kernel, operand_types):
        pass


@dataclasses.dataclass(frozen=True)
class GarbageLauncher(Launcher):
    """Fills every output of every kernel with multiples of `value`."""

    value: float = 0.0

    def check_kernel(self, kernel, operand_types):
        pass

    def launch(self, kernel, output_types, operands):
        def fill(output):
            signs = np.random.default_rng(0).normal(size=output.shape)
            is_real = np.issubdtype(output.dtype, np.floating)
            return self.value * signs if is_real else np.ones(output.shape, output.dtype)

        return [jax.numpy.asarray(fill(output)) for output in output_types]
