"""The results as Markdown tables."""

import statistics
from typing import Any

from benchmarks.workloads import WORKLOADS


def print_report(rows: dict[str, dict[str, Any]]) -> None:
    """Print the comparison, our other interfaces, and every contender."""
    print_table([{"Workload": name} | _headline(row) for name, row in rows.items()])
    if ratios := [
        row["speedup"] for name, row in rows.items() if "speedup" in row and name in WORKLOADS
    ]:
        print(f"\nGeometric mean, standard workloads: {statistics.geometric_mean(ratios):.1f}×")
    print_table([{"Workload": name} | _costs(row) for name, row in rows.items()])
    print_table([{"ms": name} | row["interfaces"] for name, row in rows.items()])
    contenders: dict[str, dict[str, Any]] = {}
    for name, row in rows.items():
        for found in row["contenders"]:
            cells = contenders.setdefault(found["name"], {"ms": found["name"]})
            cells[name] = found["solve_ms"] if found["accurate"] else f"off by {found['error']:.0e}"
    if contenders:
        print_table(list(contenders.values()))


def _headline(row: dict[str, Any]) -> dict[str, Any]:
    ours = {"jaxmdp, ms": row["ours"]["solve_ms"]}
    if "peer" not in row:
        return ours
    peer = {"Fastest peer": row["peer"]["name"], "Its ms": row["peer"]["solve_ms"]}
    return ours | peer | {"Speed-up": f"{row['speedup']:.1f}×"}


def _costs(row: dict[str, Any]) -> dict[str, Any]:
    peers = [found for found in row["contenders"] if found["is_peer"] and found["accurate"]]
    return {
        "From NumPy, ms": row["ours"]["from_numpy_ms"],
        "Best peer's": min((found["from_numpy_ms"] for found in peers), default=None),
        "First build, s": row["first_build_s"],
        "First solve, s": row["first_solve_s"],
        "Peak MB": row.get("peak_mb"),
        "Inputs, MB": row["input_mb"],
    }


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print rows that map a column's name to its cell."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_format(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def _format(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 20 else f"{cell:.1f}"
    return "" if cell is None else str(cell)
