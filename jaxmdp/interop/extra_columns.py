"""Checks that ignoring the extra columns of a transition list does not change its model."""

import re

import numpy as np

from jaxmdp.core.inputs import as_array, is_float, is_traced
from jaxmdp.interop.csv_columns import ExtraColumn
from jaxmdp.models.processes import Data

# These patterns match names in lower case, without spaces or punctuation.
_AFFIXES = (
    r"(?:is|has|was|at|of|to|next|reached|episode|game|state|action|transition|step|flag|s'?)*"
)
_NEGATION = re.compile(f"{_AFFIXES}(?:not|non)")
_DESCRIPTION = re.compile(r".*(?:name|label|note|comment|description|reason)s?")
_DISCOUNT = re.compile(f"{_AFFIXES}(?:discount(?:ing|factor|rate)?|gamma|γ|beta|β)+{_AFFIXES}")

_TERMINATION_ADVICE = "To end an episode, transition to a state with a self-loop and reward 0"
_AVAILABILITY_ADVICE = "To forbid an action, omit its rows"
# The names of a flag, the value at which it has no effect, and how to express it otherwise.
_FLAGS = [
    (r".*(?<!de)(?:termina[lt]|absorb).*", False, _TERMINATION_ADVICE),
    ("done|end|ended|final|finished|goal|sink|islast|gameover", False, _TERMINATION_ADVICE),
    ("continue|continuing|continuation|alive", True, _TERMINATION_ADVICE),
    ("forbidden|masked|disabled|illegal|invalid|infeasible", False, _AVAILABILITY_ADVICE),
    ("mask|allowed|available|enabled|legal|valid|feasible", True, _AVAILABILITY_ADVICE),
]
_BOOLEANS = {
    False: re.compile(r"0([.,]0*)?|f|false|n|no", re.IGNORECASE),
    True: re.compile(r"1([.,]0*)?|t|true|y|yes", re.IGNORECASE),
}


def check_extra_column(column: ExtraColumn, discount: Data | None) -> None:
    """Raise if `column` sets a flag or a discount that the imported model would not have."""
    if _DISCOUNT.fullmatch(column.name):
        _check_discount(column, discount)
    elif not _DESCRIPTION.fullmatch(column.name):
        _check_flag(column)


def _check_flag(column: ExtraColumn) -> None:
    negation = _NEGATION.match(column.name)
    name = column.name[negation.end() :] if negation else column.name
    for pattern, default, advice in _FLAGS:
        if re.fullmatch(f"{_AFFIXES}(?:{pattern}){_AFFIXES}", name):
            expected = _BOOLEANS[default != bool(negation)]
            if mismatch := column.find_mismatch(expected.fullmatch):
                line, text = mismatch
                raise ValueError(
                    f"line {line}: the column {column.title!r} is not understood, and its value "
                    f"{text!r} may change the model. {advice}. Then remove or rename the column"
                )


def _check_discount(column: ExtraColumn, discount: Data | None) -> None:
    discounts = None if discount is None or is_traced(discount) else as_array(discount, "discount")

    def equals_discount(text: str) -> bool:
        if discounts is None:
            return False
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            return False
        # A float32 discount is compared at its own precision.
        with np.errstate(over="ignore"):
            rounded = np.asarray(value, discounts.dtype if is_float(discounts) else float)
        return bool((np.asarray(discounts) == rounded).all())

    if mismatch := column.find_mismatch(equals_discount):
        line, text = mismatch
        argument = "traced" if is_traced(discount) else "missing" if discount is None else discount
        raise ValueError(
            f"line {line}: the column {column.title!r} has {text!r}, but the discount argument is "
            f"{argument}. Pass a discount that equals every row's, or remove or rename the column"
        )
