"""Methods that learn or plan from samples of a model, to compare with its exact solution.

Each is a compiled loop. Leading axes of the model, the key and the rates are a batch.
"""

from jaxmdp.learn.episodes import Trajectory, monte_carlo, rollout
from jaxmdp.learn.linear import linear_td, minimize_bellman_error
from jaxmdp.learn.real_time import rtdp
from jaxmdp.learn.results import Learned
from jaxmdp.learn.temporal import q_learning, sarsa, td0
from jaxmdp.learn.tree_search import Search, mcts
from jaxmdp.learn.updates import (
    epsilon_greedy,
    q_learning_update,
    sarsa_update,
    td0_update,
    td_error,
)

__all__ = [
    "Learned",
    "Search",
    "Trajectory",
    "epsilon_greedy",
    "linear_td",
    "mcts",
    "minimize_bellman_error",
    "monte_carlo",
    "q_learning",
    "q_learning_update",
    "rollout",
    "rtdp",
    "sarsa",
    "sarsa_update",
    "td0",
    "td0_update",
    "td_error",
]
