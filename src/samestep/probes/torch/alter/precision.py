"""Float32 arithmetic whose random draws can be seen. Under autocast, rounding hides faults of several percent."""

from typing import Any

import torch
from torch import nn

from samestep.probes.patch import Original, Patch, bind
from samestep.probes.session import Session
from samestep.probes.sites import caller
from samestep.probes.torch import compat
from samestep.recording.events import AUTOCAST_OFF, AUTOCAST_UNCHECKED

WANTED = "_samestep_wanted"


def precision(session: Session, on_gpu: bool) -> list[Patch]:
    regions: list[bool] = []  # whether the script wants autocast, for each of its contexts that is open

    def autocast(original: Original, *args: Any, **kwargs: Any) -> None:
        call = bind(original, args, kwargs)
        given = call.arguments
        if not on_gpu and given["device_type"] == "cuda":
            given["device_type"] = "cpu"
            given["dtype"] = torch.bfloat16 if given.get("dtype") == torch.bfloat16 else compat.half_type_of_cpu()
        is_wanted = given.get("enabled", True)
        if not session.plan.crash_control and session.plan.precision != "autocast":
            if is_wanted:
                session.note("altered", AUTOCAST_OFF)
                session.note("unchecked", AUTOCAST_UNCHECKED)
            given.update(enabled=False, dtype=None)
        original(*call.args, **call.kwargs)
        setattr(args[0], WANTED, is_wanted)

    def enter(original: Original, context: Any) -> Any:
        regions.append(getattr(context, WANTED, False))
        return original(context)

    def leave(original: Original, context: Any, *error: Any) -> Any:
        del regions[-1:]
        return original(context, *error)

    def is_enabled(original: Original, *args: Any, **kwargs: Any) -> bool:
        """The user's own code may insist on it."""
        is_users = session.sites.user_file(caller().f_code.co_filename)
        return regions[-1] if regions and is_users else original(*args, **kwargs)

    def compile_nothing(original: Original, model: Any = None, **kwargs: Any) -> Any:
        session.note("altered", "torch.compile was off")
        return original(model, **{**kwargs, "backend": "eager", "mode": None, "options": None, "fullgraph": False})

    def script_nothing(original: Original, *args: Any, **kwargs: Any) -> Any:
        if session.sites.user_file(caller().f_code.co_filename):  # libraries script their helpers as they load
            session.note("altered", "TorchScript was off")
        return original(*args, **kwargs)

    def attention(original: Original, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Fused kernels draw their dropout masks out of sight, and most exist for half precision on a GPU only."""
        if on_gpu and kwargs.get("dropout_p", args[4] if len(args) > 4 else 0):
            session.note("altered", "attention with dropout ran unfused, so that its masks can be replayed")
        elif not torch.backends.cuda.math_sdp_enabled():
            session.note("altered", "attention ran unfused, though the script allows only fused kernels")
        else:
            return original(*args, **kwargs)
        with compat.unfused_attention():
            return original(*args, **kwargs)

    patches = [
        Patch("torch.amp", "autocast.__init__", autocast),
        Patch("torch", "compile", compile_nothing),
        Patch("torch.jit", "script", script_nothing),
    ]
    if session.plan.precision == "float32" and not session.plan.crash_control:
        patches += [
            Patch("torch.amp", "autocast.__enter__", enter),
            Patch("torch.amp", "autocast.__exit__", leave),
            Patch("torch", "is_autocast_enabled", is_enabled),
        ]
    if not on_gpu or not session.plan.crash_control:
        patches.append(Patch("torch.nn.functional", "scaled_dot_product_attention", attention))
    return patches


def show_recurrent_dropout(session: Session, model: nn.Module) -> None:
    """cuDNN draws an RNN's dropout masks out of sight."""
    if torch.backends.cudnn.enabled and any(isinstance(m, nn.RNNBase) and m.dropout for m in model.modules()):
        session.note("altered", "cuDNN was off, so that an RNN's dropout masks can be replayed")
        torch.backends.cudnn.enabled = False
