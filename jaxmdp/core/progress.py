"""Telling the user how a long job is going."""

import logging
from typing import Any

from tqdm.auto import tqdm

logger = logging.getLogger("jaxmdp")


def progress_bar(total: int, unit: str, progress: bool | None, done: int = 0) -> Any:
    """A bar with the rate and time left. By default, only on a terminal or in a notebook."""
    shown = {"disable": None, "delay": 1} if progress is None else {"disable": not progress}
    return tqdm(total=total, initial=done, unit=unit, unit_scale=total >= 10_000, **shown)
