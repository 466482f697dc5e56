"""The kind of device that a task is compiled for."""

import contextlib
import contextvars
import dataclasses

from jaxmdp.core.context import setting
from jaxmdp.kernels.launcher import Launcher, find_launcher
from jaxmdp.proposers.base import Proposer


@dataclasses.dataclass(frozen=True)
class Target:
    """A static argument of every compiled task."""

    platform: str
    launcher: Launcher | None = None
    """Runs the fused kernels, where they are available."""
    proposer: Proposer | None = None
    """Replaces the proposer that would be selected."""

    @classmethod
    def for_platform(cls, platform: str) -> "Target":
        """Return the target of a JAX platform, with every kernel that this process can launch."""
        return cls(platform, find_launcher() if platform in ("cuda", "gpu") else None)

    @property
    def is_cpu(self) -> bool:
        """Whether members run one after another."""
        return self.platform == "cpu"


_forced_target = contextvars.ContextVar[Target | None]("forced_target", default=None)


def map_as_on(
    platform: str, launcher: Launcher | None = None, proposer: Proposer | None = None
) -> contextlib.AbstractContextManager[None]:
    """Map batches as on another platform, so that tests reach that code on any machine."""
    return setting(_forced_target, Target(platform, launcher, proposer))


def get_forced_target() -> Target | None:
    """Return the target that `map_as_on` has set, if any."""
    return _forced_target.get()
