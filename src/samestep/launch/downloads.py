"""Carries downloaded models from one run's overlay to the next, so that a check fetches each once.

Nothing else is carried: a run must never resume from another's checkpoint.
"""

import os
from pathlib import Path

HUB_PREFIXES = ("models--", "datasets--")  # the Hugging Face cache, wherever the script keeps it
CACHES = (("hub", "checkpoints"), (".keras", "models"), (".keras", "datasets"))


def keep(upper: Path, real: Path, kept: Path) -> None:
    """`upper` holds a finished run's changes to the folder `real`. `kept` stands for the root of the file system."""
    for parent, folders, _ in os.walk(upper):
        for folder in [Path(parent, name) for name in folders]:
            if folder.name.startswith(HUB_PREFIXES) or folder.parts[-2:] in CACHES:
                folders.remove(folder.name)
                _link_tree(folder, kept / real.relative_to(real.anchor) / folder.relative_to(upper))


def restore(kept: Path, real: Path, upper: Path) -> None:
    _link_tree(kept / real.relative_to(real.anchor), upper)


def _link_tree(source: Path, target: Path) -> None:
    for parent, _, files in os.walk(source):
        folder = target / Path(parent).relative_to(source)
        folder.mkdir(parents=True, exist_ok=True)
        for file in (Path(parent, name) for name in files):
            # An overlay marks a deleted file with a device node.
            if (file.is_symlink() or file.is_file()) and not os.path.lexists(folder / file.name):
                os.link(file, folder / file.name, follow_symlinks=False)
