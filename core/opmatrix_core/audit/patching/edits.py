"""Small changes to a file of Python that leave the rest of its text as it is."""

import ast
import difflib
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from opmatrix_core.audit.source import Module

Node = ast.expr | ast.keyword | ast.stmt | ast.alias


class NotPlain(Exception):
    """The edit needs a person. The message says why."""


class Editor:
    def __init__(self, module: Module) -> None:
        self._module, self._text = module, module.text
        self._lines = self._text.splitlines(keepends=True)
        self._starts = [0, *accumulate(map(len, self._lines))]
        self._newline = "\r\n" if b"\r\n" in self._text else "\n"
        self._edits: list[tuple[int, int, str]] = []
        self._needed: set[tuple[str, str]] = set()

    def text(self, node: Node) -> str:
        return self._text[slice(*self._span(node))].decode()

    def call(self, node: ast.Call, arguments: Sequence[str], function: str = "") -> str:
        """The text of that call with other arguments, laid out as it was."""
        function = function or self.text(node.func)
        spans = sorted([*map(self._span, node.args), *map(self._span, node.keywords)])
        if not spans or not arguments:
            return f"{function}({', '.join(arguments)})"
        ends = [(0, self._span(node.func)[1]), *spans, (self._span(node)[1], 0)]
        head, *commas, tail = (self._text[a[1] : b[0]].decode() for a, b in pairwise(ends))
        if any("#" in gap for gap in (head, *commas, tail)):
            raise NotPlain("a comment is in the way")
        commas += (commas[-1:] or [", "]) * len(arguments)
        listed = "".join(text + comma for text, comma in zip(arguments[:-1], commas, strict=False))
        return f"{function}{head}{listed}{arguments[-1]}{tail}"

    def replace(self, node: Node, *texts: str) -> None:
        """Several texts become neighbours in the list that holds `node`."""
        self._edits.append((*self._span(node), self._comma(node).join(texts)))

    def add_after(self, node: Node, text: str) -> None:
        end = self._span(node)[1]
        self._edits.append((end, end, self._comma(node) + text))

    def delete(self, node: Node) -> None:
        """Deletes a node and its comma. If it has lines to itself, those and its comment go too."""
        start, end = self._span(node)
        after = re.compile(rb"[ \t]*,?[ \t]*(#[^\r\n]*)?(\r?\n)?").match(self._text, end)
        assert after and node.end_lineno
        first = node.lineno - 1
        if after[2] and not self._text[self._starts[first] : start].strip():
            # A comment above may be about the lines that follow too, unless none does.
            if self._lines[node.end_lineno].lstrip().startswith((b"#", b")", b"]")):
                while self._lines[first - 1].lstrip().startswith(b"#"):
                    first -= 1
            self._edits.append((self._starts[first], after.end(), ""))
        else:
            self._edits.append((start, after.start(2) if after[2] else after.end(), ""))

    def keep_a_tuple(self, only: Node) -> None:
        """Brackets round one element need a comma."""
        end = self._span(only)[1]
        if not self._text[end:].lstrip().startswith(b","):
            self._edits.append((end, end, ","))

    def need(self, module: str, name: str) -> None:
        """Have that name imported, if an edit comes to use it."""
        self._needed.add((module, name))

    def diff(self) -> str:
        text = self._text
        # From the end, so that offsets hold. Insertions at one place keep their order.
        for start, end, new in sorted(self._edits + self._imports(), key=lambda e: e[:2])[::-1]:
            text = text[:start] + new.encode() + text[end:]
        if text == self._text:
            return ""
        ast.parse(text)
        old, new_lines = (re.findall(r".*\n|.+", x.decode()) for x in (self._text, text))
        path = self._module.path
        return "".join(difflib.unified_diff(old, new_lines, f"a/{path}", f"b/{path}"))

    def _imports(self) -> list[tuple[int, int, str]]:
        statements = [x for x in self._module.tree.body if isinstance(x, ast.ImportFrom)]
        bound = {alias.asname or alias.name for x in statements for alias in x.names}
        edits = []
        used = {word for *_, text in self._edits for word in re.findall(r"\w+", text)} - bound
        for module, name in sorted(need for need in self._needed if need[1] in used):
            if same := next((x for x in statements if x.module == module), None):
                last = same.names[-1]
                alone = self._lines[last.lineno - 1].strip(b" ,\r\n") == last.name.encode()
                end = self._span(last)[1]
                edits.append((end, end, (self._comma(last) if alone else ", ") + name))
            else:
                ours = next(x for x in statements if (x.module or "").startswith("torch"))
                start = self._starts[ours.lineno - 1]
                edits.append((start, start, f"from {module} import {name}{self._newline}"))
        return edits

    def _comma(self, node: Node) -> str:
        return f",{self._newline}{' ' * node.col_offset}"

    def _span(self, node: Node) -> tuple[int, int]:
        assert node.end_lineno and node.end_col_offset is not None
        start = self._starts[node.lineno - 1] + node.col_offset
        return start, self._starts[node.end_lineno - 1] + node.end_col_offset
