"""The oldest frameworks that can be observed. This imports none, since `compat` would fail on an older one."""

import re
from types import ModuleType

OLDEST = {"torch": (2, 1), "tensorflow": (2, 15)}


def too_old(framework: ModuleType) -> str:
    """One line that says so, if it is."""
    name, version = framework.__name__, framework.__version__
    oldest = OLDEST.get(name, ())
    if tuple(int(number) for number in re.findall(r"\d+", version)[:2]) >= oldest:
        return ""
    return f"{name} {version} is installed, and the oldest that samestep can observe is {'.'.join(map(str, oldest))}"
