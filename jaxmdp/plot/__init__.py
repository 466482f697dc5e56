"""Pictures. Each function draws on the `Axes` given, or on a new one, and returns it.

They need Matplotlib, which comes with the extra `plot`.
"""

from jaxmdp.plot.backups import backup
from jaxmdp.plot.curves import convergence
from jaxmdp.plot.maps import grid, sensitivity

__all__ = ["backup", "convergence", "grid", "sensitivity"]
