"""Describes the public interface of the samestep that Python finds. To record a release's:

python tests/interface.py > tests/data/interface-1.json
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pkgutil
import re

import samestep

COMMANDS = ("check", "watch", "doctor", "compare", "explain", "demo")


def arguments(name):
    """Each argument's name, kind and default. An exception class of no arguments of its own has none to show."""
    value = pkgutil.resolve_name(name)
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    return [[p.name, p.kind.name, _default(p.default)] for p in inspect.signature(value).parameters.values()]


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    return "a function" if callable(value) else repr(value)


def members(name):
    """The public fields, properties and methods of a class."""
    value = pkgutil.resolve_name(name)
    if not inspect.isclass(value):
        return []
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return sorted({member for member in (*dir(value), *fields) if not member.startswith("_")})


def options(command):
    """Each option as `--help` shows it, with its placeholder or its choices."""
    main = importlib.import_module("samestep.cli.main")
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main.build_parser().parse_args([command, "--help"])
    usage = output.getvalue().partition("\n\n")[0]
    return [" ".join(option.split()) for option in re.findall(r"\[(-[^]]+)\]", usage)]


def public_names():
    events = importlib.import_module("samestep.recording.events")
    classes = [name for name, value in vars(events).items() if getattr(value, "__module__", "") == events.__name__]
    methods = [name for name in members("samestep:Towers") if callable(getattr(samestep.Towers, name))]
    return [
        *(f"samestep:{name}" for name in samestep.__all__),
        *(f"samestep:Towers.{name}" for name in methods),
        "samestep.testing:assert_same",
        "samestep.recording.reader:read",
        *(f"samestep.recording.events:{name}" for name in classes),
    ]


if __name__ == "__main__":
    entries = {name: {"arguments": arguments(name), "members": members(name)} for name in public_names()}
    entries |= {f"samestep {command}": {"options": options(command)} for command in COMMANDS}
    print("{\n" + ",\n".join(f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()) + "\n}")
