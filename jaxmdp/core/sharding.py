"""Arrays whose types say how they are split over a mesh, as those of `jax.make_mesh` do."""

from collections.abc import Callable, Iterable
from typing import Any

import jax


def lead_type(types: Iterable[Any]) -> Any:
    """The largest of these array types that is split over explicit mesh axes, if any is."""
    split = (found for found in types if any(found.sharding.spec))
    return max(split, key=lambda found: found.size, default=None)


def split_like(lead: Any, shape: tuple[int, ...]) -> jax.NamedSharding:
    """A sharding that splits the axes that look like the lead's. A wrong guess only moves data."""
    spec: list[Any] = [None] * len(shape)
    for place, (size, name) in enumerate(zip(lead.shape, lead.sharding.spec, strict=False)):
        alike = [axis for axis, length in enumerate(shape) if length == size and not spec[axis]]
        if name and alike:
            spec[place if place in alike else alike[0]] = name
    return jax.NamedSharding(lead.sharding.mesh, jax.P(*spec))


def with_automatic_axes[T](function: Callable[..., T], *args: Any) -> T:
    """Call a function, and leave it to the compiler to split what it computes on the way."""
    lead = lead_type(map(jax.typeof, jax.tree.leaves(args)))
    if lead is None:
        return function(*args)
    plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    results = jax.tree.map(lambda x: split_like(lead, x.shape), jax.eval_shape(function, *plain))
    return jax.sharding.auto_axes(function, out_sharding=results)(*args)
