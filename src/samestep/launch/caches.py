"""The folders in which libraries keep downloads, compiled code and their locks."""

import os
from pathlib import Path

VARIABLES = (
    "HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_DATASETS_CACHE HF_MODULES_CACHE HF_METRICS_CACHE TRANSFORMERS_CACHE "
    "TORCH_HOME TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR TFDS_DATA_DIR"
).split()
# Unless they are set, the others lie below the first of these.
DEFAULTS = {"XDG_CACHE_HOME": "~/.cache", "KERAS_HOME": "~/.keras", "CLEARML_CACHE_DIR": "~/.clearml"}


def by_variable() -> dict[str, Path]:
    named = {**DEFAULTS, **{name: os.environ[name] for name in (*VARIABLES, *DEFAULTS) if os.environ.get(name)}}
    return {name: Path(os.path.abspath(os.path.expanduser(value))) for name, value in named.items()}
