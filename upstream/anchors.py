"""Edits that find their place by name, so that this repository holds none of the code that they change."""

import ast
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent, indent

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef)


class AnchorError(Exception):
    """An anchor does not name exactly one place."""


@dataclass(frozen=True)
class Place:
    """One statement. Any edit moves the lines of its file, so a place is good for one edit."""

    path: Path
    node: ast.stmt

    def before(self, code: str) -> None:
        """Insert above the statement and the comments that introduce it."""
        lines, start = self._lines(), self._span()[0]
        while start and lines[start - 1].lstrip().startswith("#"):
            start -= 1
        self._splice(start, start, self._aligned(code) + self._gap())

    def after(self, code: str) -> None:
        end = self._span()[1]
        self._splice(end, end, self._gap() + self._aligned(code))

    def replace(self, code: str) -> None:
        self._splice(*self._span(), self._aligned(code))

    def delete(self) -> None:
        start, end = self._span()
        self._splice(start, end + len(self._gap()), "")

    def decorate(self, decorator: str) -> None:
        start = self._span()[0]
        self._splice(start, start, self._aligned(decorator))

    def wrap(self, head: str, tail: str = "") -> None:
        """Indent the statement under `head`, and follow it with `tail`."""
        self._splice(*self._span(), self._aligned(head) + indent(self._text(), "    ") + self._aligned(tail))

    def swap(self, old: str, new: str) -> None:
        """Replace a fragment that occurs once in the statement."""
        if (count := self._text().count(old)) != 1:
            raise AnchorError(f"{self.path.name}:{self.node.lineno} holds {old!r} {count} times, not once")
        self._splice(*self._span(), self._text().replace(old, new))

    def drop_line(self, fragment: str) -> None:
        """Remove the one line of the statement that holds a fragment."""
        lines = [line for line in self._text().splitlines(keepends=True) if fragment in line]
        if len(lines) != 1:
            raise AnchorError(f"{self.path.name}:{self.node.lineno} has {len(lines)} lines with {fragment!r}")
        self.swap(lines[0], "")

    def _lines(self) -> list[str]:
        return self.path.read_text(encoding="utf-8").splitlines(keepends=True)

    def _span(self) -> tuple[int, int]:
        first = min(node.lineno for node in [self.node, *getattr(self.node, "decorator_list", [])])
        return first - 1, self.node.end_lineno or first

    def _text(self) -> str:
        return "".join(self._lines()[slice(*self._span())])

    def _gap(self) -> str:
        if not isinstance(self.node, _DEFINITIONS):
            return ""
        return "\n" if self.node.col_offset else "\n\n"

    def _aligned(self, code: str) -> str:
        return indent(dedent(code).strip("\n") + "\n", " " * self.node.col_offset) if code else ""

    def _splice(self, start: int, end: int, text: str) -> None:
        lines = self._lines()
        self.path.write_text("".join([*lines[:start], text, *lines[end:]]), encoding="utf-8")


@dataclass(frozen=True)
class Source:
    """A Python file of the project that is being changed."""

    path: Path

    def at(self, scope: str, fragment: str = "", which: tuple[int, int] = (1, 1)) -> Place:
        """The definition with the dotted name `scope`, or the statement in it whose first line holds `fragment`.

        The empty scope is the module. `which=(2, 3)` picks the second of exactly three matches.
        """
        text = self.path.read_text(encoding="utf-8")
        lines = text.splitlines()
        found: list[ast.AST] = [ast.parse(text)]
        for name in scope.split(".") if scope else []:
            children = [child for node in found for child in ast.iter_child_nodes(node)]
            found = [child for child in children if isinstance(child, _DEFINITIONS) and child.name == name]
        if fragment:
            inside = [child for node in found for child in ast.walk(node)]
            found = [node for node in inside if isinstance(node, ast.stmt) and fragment in lines[node.lineno - 1]]
        matches = sorted((node for node in found if isinstance(node, ast.stmt)), key=lambda node: node.lineno)
        number, total = which
        if len(matches) != total:
            raise AnchorError(f"{self.path.name}: {scope!r} {fragment!r} matches {len(matches)} places, not {total}")
        return Place(self.path, matches[number - 1])
