"""A step that stands alone: all that a replay needs in order to take it without the steps before."""

from collections.abc import Sequence
from dataclasses import dataclass

from samestep.recording import names
from samestep.recording.events import (
    Epoch,
    Fetch,
    GeneratorState,
    GroupSettings,
    Moment,
    OptimizerState,
    State,
    Update,
    Value,
)
from samestep.recording.reader import Process


@dataclass(frozen=True)
class Snapshot:
    """One step of some ranks' recording. Its tensors and samples lie in the recording's store."""

    ranks: Sequence[Process]
    step: int

    def weights(self, model: str, moment: Moment) -> list[dict[str, Value]]:
        """The parameters and buffers of each rank that used the model then. A pipeline's stages are parts of one."""
        found = []
        for rank in self.ranks:
            states = {state.model: state for state in rank.of(State, self.step) if state.moment == moment}.values()
            values = {name: value for state in states for name, value in state.values.items()}
            found.append({name: value for name, value in values.items() if names.model_of(name) == model})
        return [values for values in found if values]

    @property
    def optimizer_state(self) -> list[OptimizerState]:
        """Each rank's. It is twice the weights, so it is stored only for each optimizer's first recorded step."""
        found = [state for rank in self.ranks if (state := rank.last(OptimizerState, self.step))]
        return found if len(found) == len(self.ranks) else []

    @property
    def settings(self) -> GroupSettings:
        update = self.ranks[0].last(Update, self.step)
        return update.settings if update else ()

    @property
    def updates(self) -> list[Update]:
        """Each rank's, or nothing unless all have one."""
        found = [update for rank in self.ranks if (update := rank.last(Update, self.step))]
        return found if len(found) == len(self.ranks) else []

    @property
    def generators(self) -> GeneratorState | None:
        """The first rank's."""
        return self.ranks[0].last(GeneratorState, self.step)

    def open_pass(self, line: str) -> Epoch | None:
        """The pass over a loader that a line had begun most recently by this step."""
        begun = [epoch for epoch in self.ranks[0].of(Epoch) if epoch.step <= self.step and epoch.line == line]
        return begun[-1] if begun else None

    def samples(self, epoch: Epoch, batches_per_step: int) -> list[list[Fetch]]:
        """Each rank's batches of a pass, from the first that this step trains on. A loader may fetch ahead."""
        found = []
        for rank in self.ranks:
            fetches = [fetch for fetch in rank.of(Fetch) if fetch.key == epoch.key]
            num_earlier = sum(fetch.step < self.step for fetch in fetches)
            num_ahead = max(0, sum(fetch.step == epoch.step for fetch in fetches) - batches_per_step)
            found.append(fetches[max(0, num_earlier - num_ahead) :])
        return found
