"""Time jaxmdp beside its peers, print tables, and write JSON."""

import argparse
import importlib.metadata
import json
import os
import pathlib
import platform
import sys
import time
from typing import Any

import jax

from benchmarks.contenders import Contender, ours, rivals
from benchmarks.fresh import in_new_process
from benchmarks.interfaces import time_interfaces
from benchmarks.report import print_report
from benchmarks.timing import Case, Trial
from benchmarks.workloads import OTHERS, WORKLOADS

_ROUNDS = 5
_PACKAGES = {"jaxmdp", "jax", "numpy", "quantecon", "mdpsolver", "pymdptoolbox", "jaxdp", "mdpax"}


def screen(contender: Contender, case: Case) -> dict[str, Any]:
    """Time a contender for about a second. On a CPU, a sample of a large batch stands for all."""
    members = len(case.P)
    if jax.default_backend() == "cpu":
        members = max(members // 16, min(members, 32))
    trial, deadline = Trial(contender, case, members), time.perf_counter() + 1
    while len(trial.solves) < 2 or time.perf_counter() < deadline:
        trial.run(rebuild=len(trial.builds) < 2)
    return trial.summary() | {"is_peer": contender.is_peer}


def compare(case: Case, contenders: list[Contender]) -> dict[str, Any]:
    """Find the fastest accurate peers, then take turns with them on the whole batch."""
    found = {contender: screen(contender, case) for contender in contenders}
    peers = [peer for peer in contenders if peer.is_peer and found[peer]["accurate"]]
    least = min((found[peer]["solve_ms"] for peer in peers), default=0)
    close = [peer for peer in peers if found[peer]["solve_ms"] <= 3 * least]
    finalists = sorted(close, key=lambda peer: found[peer]["solve_ms"])[:3]
    trials = [
        Trial(contender, case, len(case.P)) for contender in (ours(case.workload), *finalists)
    ]
    for _ in range(1 + _ROUNDS):
        for trial in trials:
            trial.run(rebuild=True)
            if not trial.contender.keeps_state and trial.solves[-1] < 2:
                trial.run()
            # The idle threads of a peer's BLAS spin for a while, and would slow the next in turn.
            time.sleep(0.3)
    own, *others = (trial.summary() for trial in trials)
    if not own["accurate"]:
        sys.exit(f"jaxmdp is off by {own['error']}")
    row = {"ours": own, "contenders": list(found.values())}
    if accurate := [other for other in others if other["accurate"]]:
        peer = min(accurate, key=lambda other: other["solve_ms"])
        row |= {"peer": peer, "speedup": peer["solve_ms"] / own["solve_ms"]}
    return row


def describe_machine() -> dict[str, Any]:
    """The device and the versions that the figures belong to."""
    installed = importlib.metadata.distributions()
    return {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
    } | {found.name: found.version for found in installed if found.name in _PACKAGES}


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    workloads = WORKLOADS | OTHERS
    parser.add_argument("--only", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--alone", action="store_true", help="time jaxmdp only")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=pathlib.Path, default="benchmark-results.json")
    args = parser.parse_args()

    # The new processes need a share of a GPU's memory too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_enable_x64", True)
    machine, rows = describe_machine(), {}
    for name in args.only:
        print(f"Timing {name}", file=sys.stderr)
        case = Case.of(workloads[name], args.seed)
        contenders = [] if args.alone else list(rivals(case.workload))
        rows[name] = compare(case, contenders) | in_new_process(name, args.seed)
        rows[name]["interfaces"] = time_interfaces(case)
        results = {"machine": machine, "seed": args.seed, "workloads": rows}
        args.json.write_text(json.dumps(results, indent=1))
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    print_report(rows)


if __name__ == "__main__":
    main()
