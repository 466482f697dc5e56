"""Settings that hold while a program is traced."""

import contextlib
import contextvars
from collections.abc import Iterator

_on_one_cpu = contextvars.ContextVar("on_one_cpu", default=True)


@contextlib.contextmanager
def setting[T](variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Give a variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def on_one_cpu() -> bool:
    """In a task: whether it is traced for one member on one CPU, where short loops are fast."""
    return _on_one_cpu.get()


def in_wide_operations() -> contextlib.AbstractContextManager[None]:
    """Trace for an accelerator, or for states that are split between devices."""
    return setting(_on_one_cpu, False)
