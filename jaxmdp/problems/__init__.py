"""Ready models. Each is differentiable in its real parameters, and `jax.vmap` makes a batch."""

from jaxmdp.problems.chains import chain, forest, gambler, riverswim
from jaxmdp.problems.economics import bus_engine, savings
from jaxmdp.problems.grid import gridworld
from jaxmdp.problems.operations import car_rental, inventory, queue
from jaxmdp.problems.random import dirichlet, garnet

__all__ = [
    "bus_engine",
    "car_rental",
    "chain",
    "dirichlet",
    "forest",
    "gambler",
    "garnet",
    "gridworld",
    "inventory",
    "queue",
    "riverswim",
    "savings",
]
