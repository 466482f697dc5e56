"""The `jaxmdp` command."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

import jaxmdp as jm
from jaxmdp.core.files import atomic_write
from jaxmdp.core.text import describe_range
from jaxmdp.engine.api import describe_default_method
from jaxmdp.interop.files import read_model

_STATES_SHOWN = 10


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line."""
    parser = _Parser(prog="jaxmdp", description=jm.__doc__)
    parser.add_argument("--version", action="version", version=jm.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help=demo.__doc__).set_defaults(run=demo)
    solving = commands.add_parser("solve", help=solve.__doc__, description=solve.__doc__)
    solving.set_defaults(run=solve)
    solving.add_argument("file", help="a CSV list of transitions, or an archive from jaxmdp.save")
    solving.add_argument("--discount", type=float, help="from 0 to 1; a CSV file needs one")
    solving.add_argument("--tol", type=float, help="the largest error bound to accept")
    solving.add_argument("-o", "--output", help="a CSV file for each state's value and action")
    solving.add_argument(
        "--terminal-if-unlisted", action="store_true", help="a state without rows is terminal"
    )
    options = vars(parser.parse_args(argv))
    try:
        with jax.enable_x64(True):
            options.pop("run")(**options)
    except (ValueError, OSError, MemoryError, jm.SolveError, jax.errors.JaxRuntimeError) as error:
        message = " ".join(str(error).split()) or type(error).__name__
        parser.exit(1, f"jaxmdp: error: {message.partition(' To accept the best')[0]}\n")
    except KeyboardInterrupt:
        parser.exit(130, "jaxmdp: interrupted\n")


def solve(
    file: str,
    discount: float | None,
    tol: float | None,
    output: str | None,
    terminal_if_unlisted: bool,
) -> None:
    """Solve the model in a file, in float64, and print a summary."""
    if output is not None and os.path.exists(output) and os.path.samefile(file, output):
        raise ValueError(f"the output would overwrite the model in {file}")
    model = read_model(file, discount, terminal_if_unlisted, widen=True)
    progress = sys.stderr.isatty() and not model.batch_shape
    if isinstance(model, jm.MDP):
        solution = jm.solve(model, tol=tol, progress=progress)
    else:
        solution = jm.evaluate(model, tol=tol, progress=progress)
    values = np.asarray(solution.values)
    members, states = np.divmod(np.arange(values.size), model.num_states)
    table = {"member": members} if model.batch_shape else {}
    table |= {"state": states, "value": values.ravel()}
    if solution.policy is not None:
        table["action"] = np.ravel(solution.policy)
    if output is not None:
        _write_csv(output, table)

    print(f"Model:       {model}")
    print(f"Values:      {describe_range(values)}")
    print(f"Error bound: {np.max(np.asarray(solution.error_bound), initial=0):.1e}")
    print(f"Steps:       {describe_range(solution.steps)}\n")
    print(*(f"{name:>16}" for name in table))
    for row in zip(*(column[:_STATES_SHOWN] for column in table.values()), strict=True):
        print(*(f"{cell:16.10g}" for cell in row))
    if values.size > _STATES_SHOWN:
        where = "; write them all with --output" if output is None else f" in {output}"
        print(f"... and {values.size - _STATES_SHOWN:,} more{where}")


def _write_csv(path: str, table: dict[str, np.ndarray]) -> None:
    import pyarrow.csv

    with atomic_write(path) as file:
        file.write(f"{','.join(table)}\n".encode())
        pyarrow.csv.write_csv(
            pyarrow.table(table), file, pyarrow.csv.WriteOptions(include_header=False)
        )


def demo() -> None:
    """Solve and differentiate some thousands of random MDPs."""
    members, states, actions, discount = 4096, 16, 4, 0.99
    rng = np.random.default_rng(0)
    P = jax.device_put(rng.dirichlet(np.full(states, 0.2), (members, states, actions)))
    R = jax.device_put(rng.random((members, states, actions)))

    def start_value(R: Float[Array, "B S A"]) -> tuple[Float[Array, ""], jm.Solution]:
        solution = jm.solve(jm.MDP(P, R, discount))
        return solution.values[:, 0].sum(), solution

    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        visits, solution = jax.block_until_ready(jax.grad(start_value, has_aux=True)(R))
        seconds.append(time.perf_counter() - start)

    print(f"{members:,} MDPs with {states} states and {actions} actions, discount {discount}")
    print(f"Device:               {jax.devices()[0].device_kind}")
    print(f"Method:               {describe_default_method(jm.MDP(P, R, discount))}")
    print(f"Values and gradients: {1e3 * seconds[1]:.0f} ms ({seconds[0]:.1f} s with compilation)")
    print(f"Converged:            {int(solution.converged.sum()):,}")
    print(f"Worst error bound:    {float(solution.error_bound.max()):.1e}")
    print(f"Sum of dV(0)/dR:      {float(visits.sum()) / members:.6f} each, or 1 / (1 - discount)")
