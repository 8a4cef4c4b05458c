"""Gives the reference the seed that rank 0 happened to have, so that an unseeded script starts alike on both."""

import torch

from samestep.probes.session import Session
from samestep.recording.events import FIRST_SEED


class FirstSeed:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._own = torch.initial_seed()
        session.at_release.append(self._follow)

    def _follow(self) -> None:
        if self._session.plan.first_seed is not None:
            torch.default_generator.manual_seed(self._session.plan.first_seed)

    def state(self, *_: object) -> None:
        """On entering a model, by when a script that chooses its seed has done so."""
        session = self._session
        if session.step > session.plan.from_step or session.count(FIRST_SEED):
            return
        if not session.replaying:
            session.state(FIRST_SEED, self._own)
        elif torch.initial_seed() == session.plan.first_seed:
            session.note("altered", "the script sets no seed, so the reference was given the one that rank 0 had")
