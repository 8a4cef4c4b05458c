"""What samestep needs from whatever updates the weights, and what it is told as a step goes by."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from samestep.recording.events import GroupSettings

Tensor: TypeAlias = Any  # the framework's own type, which this file does not import
# An optimizer's state for one weight, by slot. None stands for a value that is neither a tensor nor a number.
Slots: TypeAlias = Mapping[str, Tensor | float | None]
# Gives an engine's parameters their `Model:path` names. It may leave out those that its listener does not follow.
Naming: TypeAlias = Callable[["Engine"], dict[str, Tensor]]


class Unscaling(NamedTuple):
    """What a loss scaler has left for the optimizer itself to do."""

    divisor: float = 1.0
    overflowed: bool = False


@dataclass(eq=False)
class Engine(ABC):
    """A view of one of the script's optimizers. It keeps nothing of its own, so one is made wherever it is needed."""

    optimizer: Any
    naming: Naming
    clips_itself: ClassVar[bool] = False  # its gradients are those before clipping, which is part of its update

    @abstractmethod
    def parameters(self) -> list[Tensor]:
        """The tensors that it updates, in an order that all ranks share."""

    def weights(self) -> dict[str, Tensor]:
        """The parameters by name. The other methods use these names."""
        return self.naming(self)

    @abstractmethod
    def gradients(self) -> dict[str, Tensor]:
        """Of the weights that have one. In TensorFlow each is a list, with a copy for each replica or one for all."""

    @abstractmethod
    def state(self) -> dict[str, Slots]:
        """Of the weights that have any. The tensors are the optimizer's own, and change with its next update."""

    @abstractmethod
    def settings(self) -> GroupSettings:
        """The numbers that steer the update. The learning rate is `lr`."""

    def settings_on_host(self) -> GroupSettings:
        """Without those that are held on a GPU, since reading them would make the step wait."""
        return self.settings()

    def group_sizes(self) -> tuple[int, ...]:
        """How many parameters share each group of settings."""
        return (len(self.parameters()),)

    def load(self, state: Mapping[str, Slots] | None, settings: GroupSettings) -> bool:
        """Replaces the settings, and the state if one is given. Says whether all of them were loaded.

        Slots may be tensors or NumPy arrays.
        """
        return False

    def weights_replaced(self) -> None:
        """For an engine that keeps copies of its weights: a replay may have written to the weights themselves."""
        return

    def own_loss_scale(self) -> float | None:
        """For an engine that scales the loss itself, and skips an update that overflows."""
        return None

    def unscaling(self) -> Unscaling:
        """It may wait for the device."""
        return Unscaling(self.own_loss_scale() or 1.0)

    def skipped_for_an_overflow(self) -> bool:
        """Asked after the update, of an engine whose ranks decide that together."""
        return False


class Listener:
    """Hears the life cycle of each update. Of optimizers that call each other, only the outermost is heard."""

    def created(self, engine: Engine) -> None:
        """An optimizer was made or given more parameters. Its model may be unfinished, so names are not yet final."""

    def update_begins(self, engine: Engine) -> None:
        """The gradients may not exist yet, if a closure is to compute them."""

    def in_closure(self, first: bool) -> AbstractContextManager[object]:
        """Surrounds each call that the optimizer makes to the script's closure."""
        return nullcontext()

    def gradients_ready(self, engine: Engine) -> None:
        """They are reduced and clipped, and no weight has changed. This comes at most once in an update."""

    def update_ends(self, engine: Engine) -> None:
        """The weights have changed."""

    def update_fails(self, engine: Engine) -> None:
        """The update raised an error. An engine that cannot see errors never says so."""

    def update_skipped(self, engine: Engine) -> None:
        """A loss scaler found an overflow, and did not call the optimizer. This comes in place of all the above."""
