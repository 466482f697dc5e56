"""Time jaxmdp beside plain JAX on one GPU, and check every member of every answer."""

import argparse
import contextlib
import json
import multiprocessing
import os
import pathlib
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import jax
import numpy as np

from benchmarks.accelerator_cases import CASES
from jaxmdp.core.machine import usable_cores
from jaxmdp.engine.target import map_as_on

_DRY_RUN_SCALE = 1 / 512
_MAX_WORKERS = 12
_COMPILE_TIMEOUT_SECONDS, _TIMING_TIMEOUT_SECONDS = 100, 20
_MAX_REPETITIONS, _TIMING_SECONDS = 21, 0.3
OURS = "jaxmdp"


def _time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def measure_case(name: str, args: argparse.Namespace, wait: Callable[[], Any]) -> dict[str, Any]:
    """Compile and check each contender, call `wait` to get the device alone, and time them."""
    jax.config.update("jax_enable_x64", name.endswith("64"))
    case = CASES[name](_DRY_RUN_SCALE if args.dry_run else 1)
    with jax.enable_x64(True):
        expected = np.asarray(case.compute_expected(), np.float64)
    contenders, rows = {OURS: case.solve} | case.baselines, {}
    with map_as_on("gpu") if args.dry_run or args.no_kernels else contextlib.nullcontext():
        for label, function in contenders.items():
            result, seconds = _time_call(function)
            rows[label] = {"first_call_s": seconds, "error": case.measure_error(result, expected)}
        wait()
        for label, function in contenders.items():
            times = [_time_call(function)[1]]
            while len(times) < _MAX_REPETITIONS and sum(times) < _TIMING_SECONDS:
                times.append(_time_call(function)[1])
            rows[label]["ms"] = 1e3 * statistics.median_low(times)
    return rows


def _run_worker(name: str, args: argparse.Namespace, connection: Connection) -> None:
    def wait() -> None:
        connection.send(None)
        connection.recv()

    try:
        connection.send(measure_case(name, args, wait))
    except Exception:
        connection.send(traceback.format_exc())


def _receive(connection: Connection, timeout_seconds: float) -> Any:
    try:
        return connection.recv() if connection.poll(max(timeout_seconds, 0)) else "timed out"
    except EOFError:
        return "the worker process exited"


def run_wave(names: list[str], args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """Compile cases in parallel processes and time them one at a time. A string is a failure."""
    context, workers = multiprocessing.get_context("spawn"), {}
    for name in names:
        connection, worker_end = context.Pipe()
        process = context.Process(target=_run_worker, args=(name, args, worker_end), daemon=True)
        process.start()
        worker_end.close()
        workers[name] = process, connection
    deadline, failures = time.monotonic() + _COMPILE_TIMEOUT_SECONDS, {}
    for name, (process, connection) in workers.items():
        if failure := _receive(connection, deadline - time.monotonic()):
            failures[name] = failure
            process.kill()
    for name, (process, connection) in workers.items():
        if name not in failures:
            connection.send(None)
        yield name, failures.get(name) or _receive(connection, _TIMING_TIMEOUT_SECONDS)
        process.kill()
        process.join()


def format_row(name: str, rows: dict[str, Any]) -> str:
    """Compare with the fastest baseline. Errors are fractions of the tolerance."""
    ours = rows[OURS]
    label = min(rows.keys() - {OURS}, key=lambda label: rows[label]["ms"])
    baseline = rows[label]
    return (
        f"{name:14} {ours['ms']:8.2f} ms, error {ours['error']:.2f}, "
        f"first call {ours['first_call_s']:4.1f} s | {baseline['ms'] / ours['ms']:5.1f}× | "
        f"{label} {baseline['ms']:.2f} ms, error {baseline['error']:.2g}"
    )


def main() -> None:
    """Run the cases. The exit status is 1 if one fails, or if jaxmdp misses its tolerance."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--json", type=pathlib.Path, default="benchmark-accelerator.json")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--no-kernels", action="store_true", help="as without the triton extra")
    parser.add_argument("--dry-run", action="store_true", help="small sizes, on any device")
    parser.add_argument("--workers", type=int, default=min(usable_cores(), _MAX_WORKERS))
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if jax.default_backend() != "gpu" and not args.dry_run:
        parser.exit(1, f"JAX's backend is {jax.default_backend()}, not a GPU. Try --dry-run.\n")
    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "cases": {}}
    print(f"{report['device']}, JAX {report['jax']}" + ", dry run" * args.dry_run, flush=True)
    wave_count, has_failed = -(-len(args.only) // args.workers), False
    for wave in range(wave_count):
        for name, rows in run_wave(args.only[wave::wave_count], args):
            is_failure = isinstance(rows, str)
            has_failed |= is_failure or not rows[OURS]["error"] <= 1
            print(f"{name} failed: {rows}" if is_failure else format_row(name, rows), flush=True)
            report["cases"][name] = rows
            args.json.write_text(json.dumps(report, indent=1))
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
