"""What a watched run leaves behind: the log of figures, each finding, and a report. All of it is bounded."""

import json
import shlex
import sys
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from samestep.findings import Finding, Report, verdict
from samestep.outcomes import Skipped
from samestep.render.json import as_json, strict
from samestep.render.terminal import finding_as_text
from samestep.rules import judging
from samestep.watching.messages import Saved, StepSummary
from samestep.watching.settings import Settings

MAX_LOG_BYTES = 32 << 20  # then it becomes the one older log that is kept
MAX_POINTS = 512  # of a curve: about as many as a plot has room for
MAX_CURVES = 8  # ranks in one plot
LAST_ROWS = 50  # of each rank, saved beside a finding
PUBLISH_SECONDS = 5  # a job that is killed leaves a report at most this old


class Point(NamedTuple):
    """One check on the report's curves. Each list has a figure for each rank that is shown."""

    step: int
    losses: list[float | None]
    local_norms: list[float | None]


def replay_command(folder: str) -> str:
    return shlex.join(["samestep", "replay", folder])


class Journal:
    def __init__(
        self, settings: Settings, world_size: int, machine: dict[str, str], unwatched: Collection[str]
    ) -> None:
        self._settings = settings
        self._world_size = world_size
        self._machine = machine
        self._unwatched = unwatched
        self._unsaved: list[Skipped] = []
        self.folder = ""  # of the snapshot
        self._path = Path(settings.log)
        self._rows: list[str] = []
        self._last: deque[str] = deque(maxlen=LAST_ROWS * world_size)
        self._points: list[Point] = []
        self._num_seen = 0
        self._stride = 1
        self._published_at = 0.0
        self._num_published = 0  # findings
        self._board: Any = None
        if settings.tensorboard:
            from tensorboard.summary import Writer

            self._board = Writer(settings.tensorboard)

    def leave_out(self, what: str) -> None:
        self._unsaved.append(Skipped(what))

    def log(self, rank: int, summary: StepSummary) -> None:
        settings = summary.facts.settings
        measured = {
            "loss": summary.loss,
            "grad_norm": summary.grad_norm,
            "local_grad_norm": summary.local_grad_norm,
            "lr": settings[0].get("lr") if settings else None,
            "seconds": summary.facts.seconds,
        }
        figures = {key: value for key, value in measured.items() if value is not None}
        row = json.dumps(strict({"step": summary.step, "rank": rank, **figures})) + "\n"
        self._last.append(row)
        self._rows.append(row)
        if self._board:
            for key, value in figures.items():
                self._board.add_scalar(f"{key}/rank {rank}", float(value), summary.step)

    def checked(self, summaries: list[StepSummary]) -> None:
        """Keeps points for the report's curves, ever more thinly."""
        if self._num_seen % self._stride == 0:
            shown = summaries[:MAX_CURVES]
            self._points.append(Point(shown[0].step, [s.loss for s in shown], [s.local_grad_norm for s in shown]))
        self._num_seen += 1
        if len(self._points) > MAX_POINTS:
            self._points = self._points[::2]
            self._stride *= 2

    def announce(self, finding: Finding) -> None:
        saved = self._path.with_suffix(f".{finding.cause}.jsonl")
        print(
            f"\nsamestep: {finding_as_text(finding)}\nmore: "
            f"`samestep explain {finding.cause}`; the last steps are in {saved}\n",
            file=sys.stderr,
            flush=True,
        )
        self._write(saved, "w", list(self._last))

    def announce_snapshot(self, saved: Saved) -> None:
        if saved.folder:
            text = f"step {saved.step} was kept: `{replay_command(saved.folder)}`"
        else:
            text = f"step {saved.step} was not kept for a replay: {saved.problem}"
            self._unsaved.append(Skipped(f"a snapshot of step {saved.step}", saved.problem))
        print(f"samestep: {text}", file=sys.stderr, flush=True)
        self._published_at = 0.0

    def _write(self, path: Path, mode: str, lines: list[str]) -> None:
        """A full disk costs the log, not the watching."""
        with suppress(OSError), path.open(mode) as file:
            file.writelines(lines)

    def publish(self, findings: list[Finding], num_checks: int, broken: list[int], final: bool) -> None:
        if self._rows:
            if self._path.is_file() and self._path.stat().st_size > MAX_LOG_BYTES:
                self._path.replace(f"{self._path}.1")
            self._write(self._path, "a", self._rows)
            self._rows = []
        if final or len(findings) > self._num_published or time.monotonic() - self._published_at > PUBLISH_SECONDS:
            self._published_at = time.monotonic()
            self._num_published = len(findings)
            if self._board:
                self._board.flush()
            if self._settings.report:
                partial = Path(f"{self._settings.report}.partial")
                with suppress(OSError):  # on a full disk the last whole report stays
                    partial.write_text(as_json(self._report(findings, num_checks, broken)))
                    partial.replace(self._settings.report)

    def _report(self, findings: list[Finding], num_checks: int, broken: list[int]) -> Report:
        reason = ""
        if broken:
            reason = f"watching failed on rank {broken[0]}"
        elif not num_checks:
            reason = "no optimizer step was seen on all ranks"
        skipped = [
            *map(Skipped, list(self._unwatched)),
            *self._unsaved,
            Skipped("whether the step equals one device's", "use `samestep check`"),
        ]
        if self._world_size == 1:
            skipped.insert(0, Skipped("the ranks against each other", "there is only one"))
        curves = {
            "loss": self._curve([point.losses for point in self._points]),
            "gradient norm before the reduction": self._curve([point.local_norms for point in self._points]),
        }
        return Report(
            verdict(findings, reason),
            command="watch",
            summary=f"watched {self._world_size} rank(s), and checked {num_checks} steps",
            steps_compared=num_checks,
            findings=tuple(judging.arrange(findings)),
            reason=reason,
            not_checked=tuple(map(str, skipped)),
            machines=({"rank": "0", **self._machine},),
            figures={"curves": curves} if self._points else {},
            folder=self.folder,
        )

    def _curve(self, by_point: list[list[float | None]]) -> dict[str, Any]:
        series = {f"rank {rank}": list(figures) for rank, figures in enumerate(zip(*by_point))}
        return {"x": [point.step for point in self._points], "axis": "step", "series": series}
