"""Arrays in a few words."""

from typing import Any

import numpy as np

from jaxmdp.core.inputs import is_traced


def describe_range(array: Any, form: str = ".10g", rest: Any = None) -> str:
    """The least and the greatest entry of an array, plus any remainder, apart from NaN."""
    if is_traced(array):
        return "traced"
    numbers = np.asarray(array, np.float64) + (0 if rest is None else np.asarray(rest))
    known = numbers[~np.isnan(numbers)]
    if not known.size:
        return "nan" if numbers.size else "none"
    low, high = (format(end, form) for end in (known.min(), known.max()))
    return low if low == high else f"{low} to {high}"
