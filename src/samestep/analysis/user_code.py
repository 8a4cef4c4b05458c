"""Reads the structure of the user's source around a recorded line."""

import ast
import tokenize
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from samestep.recording.events import Site

MAX_LINES_BACK = 12


class Parameter(NamedTuple):
    function: str
    name: str
    position: int  # among the arguments that a call spells out


def read_lines(file: str) -> list[str]:
    try:
        with tokenize.open(file) as source:
            return source.read().split("\n")
    except (OSError, SyntaxError, UnicodeDecodeError):
        return []


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0)


def _jumps(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and isinstance(node.body[-1], (ast.Continue, ast.Break, ast.Return))


def _is_main_guard(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and isinstance(test.left, ast.Name) and test.left.id == "__name__"


def _last_name(callee: ast.expr) -> str:
    return callee.attr if isinstance(callee, ast.Attribute) else getattr(callee, "id", "")


def _names_in(roots: Iterable[ast.AST]) -> set[str]:
    nodes = [node for root in roots for node in ast.walk(root) if isinstance(node, (ast.Name, ast.Attribute))]
    return {node.id if isinstance(node, ast.Name) else node.attr for node in nodes}


class UserCode:
    def __init__(self, read: Callable[[str], list[str]] = read_lines) -> None:
        self._read = read
        self._files: dict[str, list[str]] = {}

    def _lines(self, file: str) -> list[str]:
        if file not in self._files:
            self._files[file] = self._read(file)
        return self._files[file]

    def sources(self, files: Iterable[str]) -> dict[str, list[str]]:
        """The lines of these files, and of any other that was read."""
        return {file: self._lines(file) for file in [*files, *self._files]}

    def attributes_used(self, files: Iterable[str]) -> set[str]:
        """The names of all that these files call or read from an object."""
        found = set()
        for file in files:
            with suppress(SyntaxError, ValueError):
                for node in ast.walk(ast.parse("\n".join(self._lines(file)))):
                    if isinstance(node, ast.Attribute):
                        found.add(node.attr)
                    elif isinstance(node, ast.Call):
                        found.add(_last_name(node.func))
        return found

    def line(self, site: Site | None) -> str:
        return "".join(self._lines(site.file)[site.line - 1 : site.line]) if site else ""

    def index_set_at(self, site: Site | None) -> Site | None:
        """The nearest line above that gives a value to a variable with which this one indexes."""
        statement = self.statement(site)
        if site is None or statement is None:
            return None
        used = _names_in(node.slice for node in ast.walk(statement) if isinstance(node, ast.Subscript))
        for line in range(site.line - 1, max(0, site.line - MAX_LINES_BACK), -1):
            earlier = self.statement(Site(site.file, line))
            if isinstance(earlier, ast.Assign) and used & _names_in(earlier.targets):
                return Site(site.file, line)
        return None

    def statement(self, site: Site | None) -> ast.stmt | None:
        """The line's statement, if it is all on that line."""
        try:
            body = ast.parse(self.line(site).strip()).body
        except SyntaxError:
            return None
        return body[0] if len(body) == 1 else None

    def _holders(self, site: Site | None) -> list[ast.AST]:
        """The nodes that span a line."""
        if site is None:
            return []
        try:
            tree = ast.parse("\n".join(self._lines(site.file)))
        except (SyntaxError, ValueError):
            return []
        return [node for node in ast.walk(tree) if _holds(node, site.line)]

    def _calls(self, site: Site | None) -> list[ast.Call]:
        return [node for node in self._holders(site) if isinstance(node, ast.Call)]

    def names_given_as(self, site: Site | None, parameter: Parameter) -> set[str]:
        """The variables and attributes in one argument of a line's call."""
        arguments: list[ast.expr] = []
        for call in self._calls(site):
            arguments += [keyword.value for keyword in call.keywords if keyword.arg == parameter.name]
            if _last_name(call.func) == parameter.function:
                arguments += call.args[parameter.position : parameter.position + 1]
        return _names_in(arguments)

    def names_in_shapes(self, site: Site | None) -> set[str]:
        """Those that give the first length of a shape, in a line's calls."""
        nodes = [node for call in self._calls(site) for node in ast.walk(call)]
        return _names_in(node.elts[0] for node in nodes if isinstance(node, (ast.Tuple, ast.List)) and node.elts)

    def names_used(self, site: Site | None) -> set[str]:
        """The variables and attributes in a line's expressions."""
        return _names_in([node for node in self._holders(site) if isinstance(node, ast.expr)])

    def branch_before(self, site: Site | None) -> Site | None:
        """The nearest `if` that decides whether a line runs: it holds the line, or jumps past it."""
        if site is None:
            return None
        lines = []
        for holder in self._holders(site):
            if isinstance(holder, (ast.If, ast.IfExp)) and not _is_main_guard(holder.test):
                lines.append(holder.lineno)
            if isinstance(holder, (ast.For, ast.While, ast.FunctionDef)):
                lines += [node.lineno for node in holder.body if node.lineno < site.line and _jumps(node)]
        return Site(site.file, max(lines)) if lines else None

    def assigned_name(self, site: Site | None, ending_in: str = "") -> str | None:
        """For advice: what the statement at a line assigns to, unless it calls something with another name."""
        for node in self._holders(site):
            if isinstance(node, ast.Assign):
                calls_other = isinstance(node.value, ast.Call) and not ast.unparse(node.value.func).endswith(ending_in)
                return None if calls_other else ast.unparse(node.targets[0])
        return None

    def keyword_line(self, site: Site | None, keyword: str) -> Site | None:
        """The line at which the call at `site` is given an argument of this name."""
        for call in self._calls(site):
            for argument in call.keywords:
                if site and argument.arg == keyword:
                    return Site(site.file, argument.lineno)
        return None
