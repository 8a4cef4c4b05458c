"""Under --device cpu the driver shows no GPU, whatever a script or its wrapper sets."""

import os
from typing import Any

from samestep.probes import patch
from samestep.probes.patch import Original, Patch

VISIBLE = "CUDA_VISIBLE_DEVICES"
WANTED = "SAMESTEP_WANTED_DEVICES"  # carries the script's value to its children


def hide_gpus() -> None:
    """The driver reads the process's own environment. The script still finds its value in os.environ."""

    def aside(original: Original, name: Any, *value: Any) -> None:
        original(WANTED if os.fsdecode(name) == VISIBLE else name, *value)

    wanted = os.environ.get(VISIBLE) or os.environ.get(WANTED, "")
    os.putenv(VISIBLE, "")
    patch.apply(Patch("os", name, aside) for name in ("putenv", "unsetenv"))
    os.environ[VISIBLE] = wanted
