"""The folders in which libraries keep downloads, compiled code and their locks."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

from samestep.recording.mirror import Mirror

VARIABLES = (
    "HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_DATASETS_CACHE HF_MODULES_CACHE HF_METRICS_CACHE TRANSFORMERS_CACHE "
    "TORCH_HOME TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR TFDS_DATA_DIR"
).split()
# Unless they are set, the others lie below the first of these.
DEFAULTS = {"XDG_CACHE_HOME": "~/.cache", "KERAS_HOME": "~/.keras", "CLEARML_CACHE_DIR": "~/.clearml"}
INNER_CACHES = ("hub", "datasets", "huggingface/hub", "huggingface/datasets", "torch/hub")


def by_variable() -> dict[str, Path]:
    named = {**DEFAULTS, **{name: os.environ[name] for name in (*VARIABLES, *DEFAULTS) if os.environ.get(name)}}
    return {name: Path(os.path.abspath(os.path.expanduser(value))) for name, value in named.items()}


def in_mirror(mirror: Mirror) -> dict[str, str]:
    """Libraries resolve the links in a cache's path before they write, so those are taken over now."""
    places = {name: mirror.place_of(real) for name, real in by_variable().items()}
    for place, inner in itertools.product(places.values(), INNER_CACHES):
        with suppress(PermissionError):
            mirror.make_own(place / inner, may_be_walked=False)
    return {name: str(place) for name, place in places.items() if os.path.exists(place.parent)}
