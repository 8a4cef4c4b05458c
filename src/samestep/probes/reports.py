"""Records the numbers that a script prints or logs after it has evaluated a model. Its text is not kept."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.recording.events import Reported
from samestep.recording.store import digest

# A whole number is a count, unless it is a percentage.
NUMBER = re.compile(r"(?<![A-Za-z0-9.])-?(?:\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]\d+|\d+(?= ?%)|(?:nan|inf)\b)")
LAST_WORD = re.compile(r"([A-Za-z][\w@/-]*)\W*(?:tensor\W*)?$")
MAX_TEXT = 4000
MAX_LABEL = 40
MAX_REPORTS_PER_LINE = 64  # in one step
LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


class Reports:
    def __init__(self, session: Session, as_number: Callable[[Any], float | None]) -> None:
        """`as_number` reads the framework's own scalars."""
        self._session = session
        self._as_number = as_number
        self.listening = False

    def patches(self) -> list[Patch]:
        connector = "trainer.connectors.logger_connector.logger_connector"
        return [
            Patch("builtins", "print", self._print),
            Patch("logging", "Logger.handle", self._log),
            Patch("tqdm.std", "tqdm.write", self._write, optional=True),
            Patch("torch.utils.tensorboard.writer", "SummaryWriter.add_scalar", self._scalar, optional=True),
            Patch("accelerate", "Accelerator.log", self._mapping, optional=True),
            *(
                Patch(f"{p}.{connector}", "_LoggerConnector.log_eval_end_metrics", self._mapping, True)
                for p in LIGHTNING
            ),
        ]

    @property
    def _is_heard(self) -> bool:
        return self.listening and self._session.observing

    def _print(self, original: Original, /, *values: Any, **options: Any) -> Any:
        if self._is_heard:
            with self._session.mute():
                text = " ".join(map(str, values))
            self._record(text)
        return original(*values, **options)

    def _log(self, original: Original, logger: logging.Logger, record: logging.LogRecord) -> Any:
        if self._is_heard:
            # Like logging itself, this lets a message that cannot be formatted pass.
            with self._session.mute(), suppress(TypeError, ValueError, KeyError):
                self._record(record.getMessage())
        return original(logger, record)

    def _write(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_heard:
            self._record(next((arg for arg in args if isinstance(arg, str)), ""))
        return original(*args, **kwargs)

    def _scalar(self, original: Original, writer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_heard and len(args) > 1:
            self._record_values({args[0]: args[1]})
        return original(writer, *args, **kwargs)

    def _mapping(self, original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_heard and args and isinstance(args[0], Mapping):
            self._record_values(args[0])
        return original(owner, *args, **kwargs)

    def _record_values(self, values: Mapping[Any, Any]) -> None:
        numbers = {
            name: value if isinstance(value, float) else self._as_number(value) for name, value in values.items()
        }
        self._record(" ".join(f"{name} {number:.5e}" for name, number in numbers.items() if number is not None))

    def _record(self, text: str) -> None:
        session, text = self._session, text[:MAX_TEXT]
        found = list(NUMBER.finditer(text))
        sites = tuple(session.sites.stack())
        if not found or session.count(Reported, sites) >= MAX_REPORTS_PER_LINE:
            return
        words = (LAST_WORD.search(text[max(0, match.start() - MAX_LABEL) : match.start()]) for match in found)
        wording = digest(re.sub(r"[\W\d_]+", "", NUMBER.sub("", text)).encode(errors="replace"))[:16]
        numbers, labels = tuple(match[0] for match in found), tuple(word[1] if word else "" for word in words)
        session.emit(Reported(session.step, sites, wording, numbers, labels))
