"""Keeps trackers and the Hugging Face Hub from being sent anything, where a variable does not suffice."""

import inspect
import os
import re
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import wrapt

from samestep.probes import patch
from samestep.probes.patch import Original, Patch, returning

HUB = "huggingface_hub.hf_api"
# The client gains methods with each release, so those that only read are named, and all others are skipped.
HUB_READS = re.compile(
    r"(get|list|fetch|search|inspect|read|parse|resolve|verify|download|wait)_\w+|\w+_(info|exists|download)"
    r"|whoami|auth_check|run_as_future|url|_\w+"
)
TRACKIO_TARGETS = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")


def withhold_uploads(note: Callable[[str], None]) -> None:
    def skip(original: Original, *args: Any, **kwargs: Any) -> Any:
        note("uploads to the Hugging Face Hub were skipped")
        name = kwargs.get("repo_id") or next((arg for arg in args if isinstance(arg, str)), "")
        return SimpleNamespace(repo_id=name, url="", commit_url="", pr_url=None, done=lambda: True, result=lambda: None)

    def patch_hub(module: ModuleType) -> None:
        methods = inspect.getmembers(module.HfApi, inspect.isfunction)
        names = [owner + name for name, _ in methods if not HUB_READS.fullmatch(name) for owner in ("", "HfApi.")]
        patch.apply(Patch(HUB, name, skip, optional=True) for name in names)

    wrapt.register_post_import_hook(patch_hub, HUB)
    trackers = [
        ("wandb", "init", _given(mode="disabled")),
        ("wandb", "login", returning(True)),
        ("swanlab", "init", _given(mode="disabled")),
        ("swanlab", "login", returning(True)),
        ("neptune", "Run.__init__", _given(mode="debug")),
        ("comet_ml", "start", _given(online=False)),
        ("comet_ml", "login", returning(None)),
        ("clearml.utilities.check_updates", "CheckPackageUpdates.check_new_package_available", returning(None)),
        ("trackio", "init", _given(**dict.fromkeys(TRACKIO_TARGETS))),
        ("trackio", "alert", _given(webhook_url=None)),
        *_mlflow(os.environ.get("MLFLOW_TRACKING_URI")),
    ]
    patch.apply(Patch(module, name, around, optional=True) for module, name, around in trackers)


def _mlflow(local: str | None) -> list[tuple[str, str, Original]]:
    return [
        ("mlflow", "set_tracking_uri", _given(uri=local)),
        ("mlflow.tracking._tracking_service.registry", "TrackingStoreRegistry.get_store", _given(store_uri=local)),
        ("mlflow.tracking._model_registry.registry", "ModelRegistryStoreRegistry.get_store", _given(store_uri=local)),
        ("mlflow.store.tracking.file_store", "FileStore.create_experiment", _given(artifact_location=None)),
    ]


def _given(**forced: Any) -> Original:
    """Calls the original with these arguments, as far as its version has them."""

    def around(original: Original, *args: Any, **kwargs: Any) -> Any:
        call = patch.bind(original, args, kwargs)
        call.arguments.update({name: value for name, value in forced.items() if name in call.signature.parameters})
        return original(*call.args, **call.kwargs)

    return around
