"""Reads the user's source, so that advice can use their own names."""

import ast
import re
import tokenize
from collections.abc import Callable, Iterable
from functools import cache

from samestep.findings import Fix
from samestep.recording.events import Site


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


class UserCode:
    def __init__(self, read: Callable[[str], list[str]] = read_lines) -> None:
        self._lines = cache(read)

    def line(self, site: Site | None) -> str:
        return "".join(self._lines(site.file)[site.line - 1 : site.line]) if site else ""

    def statement(self, site: Site | None) -> ast.stmt | None:
        """The line's statement, if it is all on that line."""
        try:
            body = ast.parse(self.line(site).strip()).body
        except SyntaxError:
            return None
        return body[0] if len(body) == 1 else None

    def _holders(self, site: Site) -> list[ast.AST]:
        """The nodes that span a line."""
        try:
            tree = ast.parse("\n".join(self._lines(site.file)))
        except (SyntaxError, ValueError):
            return []
        return [node for node in ast.walk(tree) if _holds(node, site.line)]

    def names_passed(self, site: Site | None) -> set[str]:
        """The variables and attributes that go into a line's calls."""
        calls = [node for node in self._holders(site) if isinstance(node, ast.Call)] if site else []
        nodes = [node for call in calls for node in ast.walk(call) if isinstance(node, (ast.Name, ast.Attribute))]
        return {node.id if isinstance(node, ast.Name) else node.attr for node in nodes}

    def branch_before(self, site: Site | None) -> Site | None:
        """The nearest `if` that decides whether a line runs: it holds the line, or jumps past it."""
        if site is None:
            return None
        lines = []
        for holder in self._holders(site):
            if isinstance(holder, (ast.If, ast.IfExp)) and "__name__" not in ast.unparse(holder.test):
                lines.append(holder.lineno)
            if isinstance(holder, (ast.For, ast.While, ast.FunctionDef)):
                lines += [node.lineno for node in holder.body if node.lineno < site.line and _jumps(node)]
        return Site(site.file, max(lines)) if lines else None

    def assigned_name(self, site: Site | None, default: str) -> str:
        match = re.match(r"\s*([\w.]+)\s*=[^=]", self.line(site))
        return match[1] if match else default

    def find(self, pattern: str, near: Iterable[Site | None]) -> Site | None:
        """The first line that matches, in the files of these sites."""
        for file in dict.fromkeys(site.file for site in near if site):
            for number, text in enumerate(self._lines(file), 1):
                if re.search(pattern, text.partition("#")[0]):
                    return Site(file, number)
        return None

    def replace(self, site: Site | None, *new: str) -> Fix | None:
        """A fix that puts these lines, indented like the old one, in its place."""
        old = self.line(site)
        indent = old[: len(old) - len(old.lstrip())]
        return Fix(site.file, site.line, old, tuple(indent + line for line in new)) if site and old else None
