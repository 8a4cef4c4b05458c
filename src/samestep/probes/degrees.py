"""Sets to 1, in the reference, the settings that say over how many ranks a model is split.

They are proposed by their names, wherever the script gets them from. Each rewrite is a guess: the ranks' pieces must
then cover the reference's tensors exactly, and a difference must remain when a short name is left alone.
"""

import argparse
import atexit
import functools
import os
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from samestep.probes.patch import Original, Patch
from samestep.recording.plan import Changes

if TYPE_CHECKING:
    from samestep.probes.session import Session

SHORT = "tp|pp|cp|ep|sp|dp|mp|etp|fsdp|dp_shard|dp_replicate"
LONG = "tensor|pipeline|pipe|context|expert|sequence|model|data"
AMBIGUOUS = re.compile(rf"({SHORT})|(n(um)?_)?stages")
DEGREE = re.compile(
    rf"({SHORT})|(n(um)?_)?(pipeline_|pp_)?stages"
    rf"|(.*_)?(({SHORT}|ulysses|ring)_?(world_)?(size|degree)"
    rf"|({LONG})_(model_|tensor_)?parallel(ism)?((_shard|_replicate)?_(size|degree))?)"
)
PARSERS = (("json", "loads"), ("tomllib", "loads"), ("tomli", "loads"), ("yaml", "load"))
MAX_DEPTH = 4  # settings lie no deeper in a file


def is_degree(name: object, value: object, changes: Changes) -> bool:
    if not isinstance(name, str) or type(value) is not int or value < 2 or changes.degrees_dividing % value:
        return False
    return DEGREE.fullmatch(_plain(name)) is not None and _plain(name) not in changes.no_degrees


def _plain(name: str) -> str:
    return name.rpartition(".")[2].lstrip("-+").replace("-", "_").lower()


class Degrees:
    def __init__(self, changes: Changes, session: Callable[[], "Session"]) -> None:
        self._changes = changes
        self._session = session

    def rewrite_command(self) -> None:
        """The arguments and the environment, before the script has read either."""
        for index, word in enumerate(sys.argv):
            name, equals, value = word.rpartition("=")
            if not equals and index and sys.argv[index - 1].startswith("-"):
                name = sys.argv[index - 1]
            if value.isdecimal() and self._rewrites(name, int(value)):
                sys.argv[index] = f"{name}=1" if equals else "1"
        for name, value in list(os.environ.items()):
            if value.isdecimal() and self._rewrites(name, int(value)):
                os.environ[name] = "1"

    def rewrite_constants(self, root: str) -> None:
        """A script may test a hard-coded degree on the very next line, so its lines are followed until it trains."""

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            path = frame.f_code.co_filename
            is_own = (path.startswith(root) or not path.startswith((os.sep, "<"))) and "-packages" not in path
            return on_line if is_own and _degree_names(frame.f_code) else None

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            variables = frame.f_locals
            for name in _degree_names(frame.f_code):
                if name in variables and self._rewrites(name, variables[name]):
                    variables[name] = 1
            return on_line

        sys.settrace(on_call)
        atexit.register(sys.settrace, None)  # a script may end before it trains, and Python then empties our modules

    def _training_begins(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        sys.settrace(None)
        return original(*args, **kwargs)

    def patches(self) -> list[Patch]:
        return [
            Patch("torch.optim", "Optimizer.__init__", self._training_begins),
            Patch("argparse", "ArgumentParser.parse_known_args", self._parsed_arguments),
            *(Patch(module, name, self._parsed_file, optional=True) for module, name in PARSERS),
        ]

    def _parsed_arguments(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        parsed = original(*args, **kwargs)
        if isinstance(parsed[0], argparse.Namespace):
            self.rewrite(vars(parsed[0]))
        return parsed

    def _parsed_file(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        parsed = original(*args, **kwargs)
        if isinstance(parsed, dict):
            self.rewrite(parsed)
        return parsed

    def rewrite(self, settings: dict[Any, Any], depth: int = 0) -> None:
        for name, value in list(settings.items()):
            if self._rewrites(name, value):
                settings[name] = 1
            elif isinstance(value, dict) and depth < MAX_DEPTH:
                self.rewrite(value, depth + 1)

    def _rewrites(self, name: Any, value: Any) -> bool:
        if not is_degree(name, value, self._changes):
            return False
        state_rewrite(self._session(), name, value)
        return True


@functools.cache
def _degree_names(code: CodeType) -> list[str]:
    return [name for name in (*code.co_names, *code.co_varnames, *code.co_cellvars) if DEGREE.fullmatch(name.lower())]


def state_rewrite(session: "Session", name: str, value: object) -> None:
    if AMBIGUOUS.fullmatch(_plain(name)):
        session.guess("degree", _plain(name))
    session.note("altered", f"{name} went from {value} to 1 in the reference", even_muted=True)
