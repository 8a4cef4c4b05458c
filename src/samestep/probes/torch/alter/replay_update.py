"""Lets the reference's optimizer start from the ranks' own gradients and settings, so that updates compare exactly.

Adam turns the last bits of a gradient into several percent of an update, which would hide a fault of that size.
"""

import numpy as np
import torch

from samestep.analysis import gradients
from samestep.analysis.layout import Layout
from samestep.engines.protocol import Engine
from samestep.probes.session import Session
from samestep.probes.torch.tensors import overwrite, own_part, to_array
from samestep.recording.events import GroupSettings, Handed, Update


class HandOver:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._own_gradients: list[tuple[torch.Tensor, np.ndarray]] = []
        self._settings: tuple[GroupSettings, GroupSettings] | None = None  # its own, and those that it was handed

    def before_update(self, engine: Engine, own: Update) -> None:
        """`own` is described already, so the comparison of gradients and settings sees nothing of this."""
        session = self._session
        theirs = session.source.snapshot(session.step).updates
        if not theirs or not _take_one_step(theirs, own):
            return
        handed = [name for name, gradient in engine.gradients().items() if self._replace(name, gradient, theirs)]
        settings = _with_their_rates(own.settings, theirs[0].settings)
        if settings != own.settings and engine.load(None, settings):
            self._settings = own.settings, settings
            session.note("altered", "the reference's optimizer stepped with the ranks' rates, to compare the updates")
        session.emit(Handed(session.step, tuple(handed), engine.settings()))

    def _replace(self, name: str, gradient: torch.Tensor, theirs: list[Update]) -> bool:
        holders = [update for update in theirs if name in update.gradients]
        if not holders or any(name not in update.stored for update in holders) or gradient.layout != torch.strided:
            return False
        layout = Layout.of_gradients(holders)
        if not layout.covers(name):
            return False
        if any(len({holders[rank].gradients[name].blob for rank in ranks}) > 1 for ranks in layout.copies(name)):
            return False
        array, own = own_part(gradient, layout.assemble(name, self._session.store.get)), to_array(gradient)
        if (array.shape, array.dtype) != (own.shape, own.dtype):
            return False
        self._own_gradients.append((gradient, own.copy()))
        overwrite(gradient, array)
        return True

    def after_update(self, engine: Engine) -> None:
        """The script gets its own values back, but for settings that the optimizer itself has moved on."""
        for gradient, array in self._own_gradients:
            overwrite(gradient, array)
        self._own_gradients = []
        if self._settings is None:
            return
        restored = []
        for own, handed, now in zip(*self._settings, engine.settings()):
            untouched = {key: own[key] for key, value in handed.items() if now.get(key) == value}
            restored.append({**now, **untouched})
        engine.load(None, tuple(restored))
        self._settings = None


def _take_one_step(theirs: list[Update], own: Update) -> bool:
    """Whether the ranks' gradient is this one, but for rounding."""
    if any(update.skipped or update.loss_scale != own.loss_scale for update in [*theirs, own]):
        return False
    return gradients.relative(gradients.applied(theirs), gradients.own_gradient(own)) <= gradients.LARGEST_ROUNDING


def _with_their_rates(own: GroupSettings, theirs: GroupSettings) -> GroupSettings:
    """Whole numbers stay, since they are switches and counts, such as the number of ranks."""
    if len(own) != len(theirs):
        return own
    found = []
    for group, other in zip(own, theirs):
        rates = [key for key in group if key in other and (key == "lr" or group[key] % 1 or other[key] % 1)]
        found.append({**group, **{key: other[key] for key in rates}})
    return tuple(found)
