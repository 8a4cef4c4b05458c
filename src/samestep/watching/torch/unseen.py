"""Keeps our work out of what the script compiles or captures."""

import threading
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import torch
import wrapt

from samestep.instances import instances_of
from samestep.probes.patch import Original, Patch
from samestep.probes.sites import PACKAGE
from samestep.probes.torch import compat
from samestep.watching.torch.scan import LEFT_OUT

# During a CUDA graph's capture, no thread may wait for the device or ask how far it is. Ours takes this to do so.
DEVICE = threading.RLock()
_capture = threading.Event()
TOWERS = f"{PACKAGE}towers"  # a script may compile a model that calls its helpers


class Unseen:
    """Neither autograd nor the compiler follows what runs inside."""

    def __enter__(self) -> None:
        compat.leave_graph()
        self._callback = compat.set_frame_callback(None)
        self._grad = torch.is_grad_enabled()
        compat.set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        compat.set_grad_enabled(self._grad)
        compat.set_frame_callback(self._callback)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def patches() -> list[Patch]:
    def begin(original: Original, *args: Any, **kwargs: Any) -> Any:
        LEFT_OUT["whatever a CUDA graph replays"] = None
        _capture.set()
        DEVICE.acquire()
        try:
            return original(*args, **kwargs)
        except BaseException:
            release()
            raise

    def end(original: Original, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            release()

    def release() -> None:
        _capture.clear()
        with suppress(RuntimeError):  # the capture never began
            DEVICE.release()

    return [Patch("torch.cuda", "CUDAGraph.capture_begin", begin), Patch("torch.cuda", "CUDAGraph.capture_end", end)]


def is_any_capture() -> bool:
    return _capture.is_set()


def hide_from_compiler() -> None:
    """The compiler would take up each of our hooks that runs inside a compiled function, and break its graph there."""

    def hide(_: Any) -> None:
        loaded = {entry.__code__ for entry in instances_of(FunctionType)}
        ours = [code for code in loaded if code.co_filename.startswith(PACKAGE) and TOWERS not in code.co_filename]
        for code in ours:
            compat.never_compile(code)
            ours += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        compat.never_compile(compat.step_hook_caller())

    wrapt.register_post_import_hook(hide, compat.COMPILER)
