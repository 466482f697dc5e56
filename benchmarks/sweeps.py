"""The rate and memory of sweeps over 16-state models, beside a batch that is held in memory."""

import json
import os
import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxmdp as jm
from benchmarks.report import print_table
from benchmarks.timing import median_seconds, timed
from tests import models

SLIPS = np.linspace(0.1, 0.6, 1000)


def solve_for_start(mdp: jm.MDP) -> Array:
    """What every run computes."""
    return jm.solve(mdp, tol=1e-6).values[..., 0]


def random_model(member: dict[str, Array]) -> jm.MDP:
    """A Garnet model of 16 states and 4 actions, whose random numbers cost more than its solve."""
    return jm.problems.garnet(jax.random.key(member["seed"]), 16, 4, 3)


def lake(member: dict[str, Array]) -> jm.MDP:
    """FrozenLake, with a cost for each step."""
    layout = ["SFFF", "FHFH", "FFFH", "HFFG"]
    # The costs repeat, so that a small batch is as hard as a large sweep.
    cost = 1 / (9 + member["seed"] % 16)
    return jm.problems.gridworld(layout, slip=member["slip"], step_reward=-cost)


def given(arrays: tuple[Array, Array]) -> jm.MDP:
    """A dense model whose arrays are the parameters."""
    return jm.MDP(*arrays, 0.99)


def parameters(build: Any, count: int) -> Any:
    """A grid, or arrays on the device."""
    if build is given:
        return jax.device_put(models.garnet(np.random.default_rng(0), 16, 4, 3, (count,)))
    return jm.grid(seed=np.arange(count // len(SLIPS)), slip=SLIPS)


def sweep_rate(build: Any, count: int, stored: bool = False) -> float:
    """Members a second, once compiled."""
    params, spent = parameters(build, count), []
    run = partial(jm.sweep, lambda member: solve_for_start(build(member)), params)
    with tempfile.TemporaryDirectory() as folder:
        while len(spent) < 6 and sum(spent) < 15:
            store = pathlib.Path(folder, str(len(spent))) if stored else None
            found, seconds = timed(partial(run, store=store))
            assert not found.num_failed
            spent.append(seconds)
    return count / statistics.median(spent[1:] or spent)


def batch_rate(build: Any, count: int) -> float:
    """The same for one batch that is built and then solved on every core."""
    params = parameters(build, count)
    if build is not given:
        params, build = params.assemble(params.take(0, count)), jax.jit(jax.vmap(build))
    return count / median_seconds(lambda: solve_for_start(build(params)))


CASES = {
    f"{build.__name__}: {name}": partial(run, build, count)
    for build, many in [(lake, 10**6), (random_model, 300_000), (given, 100_000)]
    for name, run, count in [
        ("batch of 16,000", batch_rate, 16_000),
        ("batch of 100,000", batch_rate, 100_000),
        ("sweep", sweep_rate, many),
        ("sweep, stored", partial(sweep_rate, stored=True), many),
    ]
} | {
    "lake: sweep, one core": partial(sweep_rate, lake, 10**6),
    "lake: sweep of 10,000,000, stored": partial(sweep_rate, lake, 10**7, stored=True),
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    if len(sys.argv) > 1:
        if "one core" in sys.argv[1]:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        rate = CASES[sys.argv[1]]()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        print(json.dumps({"Members a second": rate, "Peak MB": peak}))
    else:
        command = [sys.executable, "-m", "benchmarks.sweeps"]
        rows = ({"Run": x} | json.loads(subprocess.check_output([*command, x])) for x in CASES)
        print_table(list(rows))
