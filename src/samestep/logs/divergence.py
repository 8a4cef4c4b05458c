"""The departures that make one finding. The first of them decides whether it is run-diverges or loss-explodes."""

from dataclasses import dataclass

from samestep.causes import Cause
from samestep.findings import Finding
from samestep.logs.aligned import Logs
from samestep.logs.departures import Departure
from samestep.logs.settle import settle
from samestep.rules.phrases import subjects

MAX_FOLLOWERS = 4  # that the notes name


@dataclass(frozen=True)
class Divergence:
    logs: Logs
    first: Departure
    later: list[Departure]

    @staticmethod
    def of(logs: Logs) -> "Divergence | None":
        """A departure that passes is reported only where nothing worse follows."""
        found = [entry for entry in logs.departures if entry.lasts or entry.blew_up] or logs.departures
        return Divergence(logs, found[0], found[1:]) if found else None

    @property
    def first_exploded(self) -> Departure | None:
        return next((entry for entry in (self.first, *self.later) if entry.is_exploded_loss), None)

    def moment(self, departure: Departure) -> str:
        return self.logs.moment(departure.series, departure.index)

    def finding(self, cause: Cause, message: str, likely: tuple[str, ...]) -> Finding:
        return Finding(
            cause.name,
            message,
            "error" if self.first.lasts or self.first_exploded else "warning",
            step=self.first.step,
            subjects=subjects(entry.series.name for entry in (self.first, *self.later)),
            notes=self._notes(),
            help=settle(*likely, step=self.logs.as_step(self.first.step)),
        )

    def _notes(self) -> tuple[str, ...]:
        first = self.first
        baseline = {0: "it was near", 1: "the good run has"}.get(len(self.logs.good), "the good runs have")
        value = first.series.y[first.index]
        notes = [f"it is {value:.4g} where {baseline} {first.expected:.4g}, and reaches {first.worst:.4g}"]
        if self.logs.good and not first.lasts:
            notes.append("it comes back later")
        notes += [f"{entry.series.name} follows at {self.moment(entry)}" for entry in self.later[:MAX_FOLLOWERS]]
        exploded = self.first_exploded
        if exploded and exploded is not first:
            notes.append(f"the first loss term to blow up is {exploded.series.name}")
        return tuple(notes)
