"""Notes the lines that set training up, which a finding may want to point at."""

from collections.abc import Callable
from typing import Any, Literal

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch.observe.state import States
from samestep.recording.events import Landmark, Site


def _outside_its_class(session: Session, made: object) -> Site | None:
    """The line that makes an object, and not the one in the user's subclass that calls the base class."""
    own_code = {getattr(vars(kind).get("__init__"), "__code__", None) for kind in type(made).__mro__}
    in_own = [frame.f_code in own_code for frame in session.sites.frames()]
    if in_own[:1] != [True] or all(in_own):
        return session.sites.here()
    return session.sites.stack()[in_own.index(False)]


def landmarks(session: Session, states: States) -> list[Patch]:
    def landmark(kind: Literal["wrap", "optimizer", "scheduler", "seed"]) -> Callable[..., Any]:
        def around(original: Original, *args: Any, **kwargs: Any) -> Any:
            site = _outside_its_class(session, args[0]) if kind == "optimizer" else session.sites.here()
            if not session.muted and not session.count(kind, site):
                session.emit(Landmark(session.step, kind, site))
            if kind in ("wrap", "optimizer"):
                states.still_setting_up()
            return original(*args, **kwargs)

        return around

    return [
        Patch("torch.optim", "Optimizer.__init__", landmark("optimizer")),
        Patch("torch.optim.lr_scheduler", "LRScheduler.__init__", landmark("scheduler")),
        Patch("torch.optim.lr_scheduler", "ReduceLROnPlateau.step", landmark("scheduler")),
        Patch("torch.nn.parallel", "DistributedDataParallel.__init__", landmark("wrap")),
        Patch("torch.nn.parallel", "DataParallel.__init__", landmark("wrap")),
        Patch("torch", "manual_seed", landmark("seed")),
    ]
