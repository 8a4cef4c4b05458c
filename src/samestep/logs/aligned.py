"""The logs that are compared, on one axis. This is all that a rule sees."""

from dataclasses import dataclass, field
from functools import cached_property

from samestep.logs.departures import WATCHED_ROLES, Departure, find_departures
from samestep.logs.names import Role, role
from samestep.logs.series import Log, Metric, Series


@dataclass(frozen=True)
class Logs:
    good: list[Log]
    bad: Log
    axis: str
    remarks: list[str] = field(default_factory=list)

    def with_role(self, *roles: Role) -> list[Metric]:
        return [
            Metric(series, [log.series[key] for log in self.good if key in log.series])
            for key, series in self.bad.series.items()
            if role(series.name) in roles
        ]

    @cached_property
    def departures(self) -> list[Departure]:
        """Earliest first."""
        return find_departures(self.with_role(*WATCHED_ROLES))

    def as_step(self, count: int) -> int | None:
        return count if self.bad.unit == "step" else None

    def moment(self, series: Series, index: int) -> str:
        own = f"{self.bad.unit} {series.steps[index]:.10g}"
        return own if self.axis == self.bad.unit else f"{own} ({self.axis} {series.x[index]:.6g})"
