"""The cost of a sampled step as models grow, and Q-learning beside pymdptoolbox."""

import importlib.util
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxmdp as jm
from benchmarks.report import print_table
from benchmarks.timing import timed
from jaxmdp import learn
from tests import models, sparse_models

STEPS = 2_000_000
KEY = jax.random.key(0)


def seconds(run: Any) -> float:
    """The better of two calls after a first."""
    return min([timed(run)[1] for _ in range(3)][1:])


def step_costs(family: str, states: int) -> dict[str, Any]:
    """Nanoseconds a step, set-up included. A queue's steps stay in cache, and a garnet's do not."""
    rng = np.random.default_rng(0)
    if family == "garnet":
        mdp = sparse_models.garnet(rng, states, 4, 3).mdp(0.9)
    else:
        mdp = sparse_models.queue(rng, states, 4).mdp(0.9)
    policy = np.full((states, 4), 0.25)
    runs = {
        "q_learning": partial(learn.q_learning, mdp, initial=0),
        "td0": partial(learn.td0, mdp, policy, initial=0),
        "monte_carlo": partial(learn.monte_carlo, mdp, policy, initial=0),
        "rtdp": partial(learn.rtdp, mdp, initial=0),
        "mcts": partial(learn.mcts, mdp, 0),
    }
    costs = {name: 1e9 * seconds(partial(run, KEY, STEPS)) / STEPS for name, run in runs.items()}
    return {"ns a step": f"{family}, {states:,} states"} | costs


def steps_per_second() -> dict[str, Any]:
    """Q-learning on one dense model of 16 states, over 1,000 seeds."""
    P, R = models.garnet(np.random.default_rng(0), 16, 4, 3)
    run = partial(learn.q_learning, jm.MDP(P, R, 0.9), jax.random.split(KEY, 1000), 50_000)
    row: dict[str, Any] = {"jaxmdp, steps a second": (ours := 5e7 / seconds(run))}
    if importlib.util.find_spec("mdptoolbox"):
        from mdptoolbox.mdp import QLearning

        theirs = 50_000 / seconds(lambda: QLearning(P.swapaxes(0, 1), R, 0.9, 50_000).run())
        row |= {"pymdptoolbox": theirs, "Ratio": f"{ours / theirs:.0f}×"}
    return row


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_table([step_costs(f, n) for f in ("queue", "garnet") for n in (100, 10_000, 100_000)])
    print_table([steps_per_second()])
