"""What a watched run leaves behind: the log of figures, each finding, and a report. All of it is bounded."""

import json
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep.findings import Finding, Report, verdict
from samestep.render.json import as_json, strict
from samestep.render.terminal import finding_as_text
from samestep.rules import judging
from samestep.watching.measure import Message
from samestep.watching.settings import Settings

MAX_LOG_BYTES = 32 << 20  # then it becomes the one older log that is kept
MAX_POINTS = 512
LAST_ROWS = 50
PUBLISH_SECONDS = 5
FIGURES = ("loss", "grad_norm", "local_grad_norm", "lr", "seconds")


class Journal:
    def __init__(
        self, settings: Settings, world_size: int, machine: dict[str, str], unwatched: tuple[str, ...]
    ) -> None:
        self._settings, self._world_size, self._machine = settings, world_size, machine
        self._unwatched = unwatched
        self._path = Path(settings.log)
        self._rows: list[str] = []
        self._last: deque[Message] = deque(maxlen=LAST_ROWS * world_size)
        self._points: list[tuple[Any, ...]] = []
        self._num_seen, self._stride = 0, 1
        self._published = 0.0, 0
        self._board: Any = None
        if settings.tensorboard:
            from tensorboard.summary import Writer

            self._board = Writer(settings.tensorboard)

    def log(self, rank: int, summary: Message) -> None:
        summary = {**summary, "lr": next((group.get("lr") for group in summary.get("settings", ())), None)}
        figures = {key: summary[key] for key in FIGURES if summary[key] is not None}
        self._last.append(strict({"step": summary["step"], "rank": rank, **figures}))
        self._rows.append(json.dumps(self._last[-1]) + "\n")
        for key, value in figures.items() if self._board else ():
            self._board.add_scalar(f"{key}/rank {rank}", float(value), summary["step"])

    def checked(self, summaries: list[Message]) -> None:
        """Keeps points for the report's curves, ever more thinly."""
        if self._num_seen % self._stride == 0:
            shown = summaries[:8]
            self._points.append((shown[0]["step"], [s["loss"] for s in shown], [s["local_grad_norm"] for s in shown]))
        self._num_seen += 1
        if len(self._points) > MAX_POINTS:
            self._points, self._stride = self._points[::2], 2 * self._stride

    def announce(self, finding: Finding) -> None:
        saved = self._path.with_suffix(f".{finding.cause}.jsonl")
        print(
            f"\nsamestep: {finding_as_text(finding)}\nmore: "
            f"`samestep explain {finding.cause}`; the last steps are in {saved}\n",
            file=sys.stderr,
            flush=True,
        )
        self._write(saved, "w", [json.dumps(row) + "\n" for row in self._last])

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
        if final or len(findings) > self._published[1] or time.monotonic() - self._published[0] > PUBLISH_SECONDS:
            self._published = time.monotonic(), len(findings)
            if self._board:
                self._board.flush()
            if self._settings.report:
                partial = Path(f"{self._settings.report}.partial")
                self._write(partial, "w", [as_json(self._report(findings, num_checks, broken))])
                with suppress(OSError):
                    partial.replace(self._settings.report)

    def _report(self, findings: list[Finding], num_checks: int, broken: list[int]) -> Report:
        reason = (
            f"watching failed on rank {broken[0]}"
            if broken
            else ""
            if num_checks
            else "no optimizer step was seen on all ranks"
        )
        steps = [point[0] for point in self._points]
        curves = {
            title: {
                "x": steps,
                "axis": "step",
                "series": {
                    f"rank {r}": [point[column][r] for point in self._points] for r in range(min(8, self._world_size))
                },
            }
            for column, title in ((1, "loss"), (2, "gradient norm before the reduction"))
        }
        alone = ("the ranks against each other (there is only one)",) * (self._world_size == 1)
        return Report(
            verdict(findings, reason),
            command="watch",
            summary=f"watched {self._world_size} rank(s), and checked {num_checks} steps",
            steps_compared=num_checks,
            findings=tuple(judging.arrange(findings)),
            reason=reason,
            not_checked=(*alone, *self._unwatched, "whether the step equals one device's (use `samestep check`)"),
            machines=({"rank": "0", **self._machine},),
            figures={"curves": curves} if steps else {},
        )
