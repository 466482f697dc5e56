"""Time and memory of large models, at one size and at about ten times that."""

import pathlib
import sys
import tempfile

import jax
import numpy as np
import pyarrow.csv

import jaxmdp as jm
from benchmarks.fresh import in_new_process
from benchmarks.report import print_table
from benchmarks.timing import timed
from benchmarks.workloads import LARGE
from tests import sparse_models


def measure(name: str) -> dict[str, object]:
    """One row of the table."""
    found = in_new_process(name, 0)
    return {
        "Model": name,
        "Build, s": found["second_build_s"],
        "Solve, s": found["second_solve_s"],
        "Inputs, MB": found["input_mb"],
        "Peak beyond them, MB": found.get("peak_mb"),
    }


def time_csv(rows: int) -> dict[str, object]:
    """The time to load a list of transitions, compilation included."""
    lists = sparse_models.garnet(np.random.default_rng(0), rows // 20, 4, 5)
    columns = *np.indices(lists.probs.shape)[:2], *lists[:2], lists.rewards.repeat(5)
    table = pyarrow.table(list(map(np.ravel, columns)), ["state", "action", "to", "p", "reward"])
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.csv")
        pyarrow.csv.write_csv(table, path)
        return {"CSV rows": f"{rows:,}", "Load, s": timed(jm.load, path, 0.9)[1]}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_table([measure(name) for name in sys.argv[1:] or LARGE])
    print_table([time_csv(rows) for rows in (10**6, 10**7)])
