"""Under --device cpu the driver shows no GPU, whatever a script or its wrapper sets."""

import os
from typing import Any

from samestep.probes.patch import Original, Patch

VISIBLE = "CUDA_VISIBLE_DEVICES"


def hide_gpus() -> list[Patch]:
    """The driver reads the process's own environment. The script still finds its value in os.environ."""

    def unless_visible(original: Original, name: Any, *value: Any) -> None:
        if os.fsdecode(name) != VISIBLE:
            original(name, *value)

    os.putenv(VISIBLE, "")
    return [Patch("os", name, unless_visible) for name in ("putenv", "unsetenv")]
