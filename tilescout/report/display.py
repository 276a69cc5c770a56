"""One description of a result, shown as plain text in a terminal and as HTML with pictures in a notebook."""

import base64
import functools
import html
import importlib
import itertools
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tilescout.errors import Error

_INSTALL = "Install the jupyter extra, or: pip install matplotlib pandas"
# A notebook keeps its outputs, and a kernel's assembly can run to megabytes.
_MOST_CODE_LINES = 120
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Blue and orange, which every kind of colour vision tells apart, and which show on light and dark pages.
_DIFF_COLOURS = {"+": "#0072b2", "-": "#d55e00"}


def optional(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Error(f"{purpose} needs {module.partition('.')[0]}. {_INSTALL}") from None


def printable(value: object) -> str:
    """Replace control characters, since names come from users' files."""
    return _CONTROL.sub("\ufffd", str(value))


def escape(value: object) -> str:
    return html.escape(printable(value))


@dataclass(frozen=True)
class Paragraph:
    text: str
    strong: bool = False

    def plain(self) -> str:
        return printable(self.text)

    def html(self) -> str:
        text = escape(self.text).replace("\n", "<br>")
        return f"<p><strong>{text}</strong></p>" if self.strong else f"<p>{text}</p>"


@dataclass(frozen=True)
class Table:
    """With no headings, it lists names and their values."""

    headings: Sequence[str]
    rows: Sequence[Sequence[object]]

    def plain(self) -> str:
        lines = [[printable(cell) for cell in row] for row in (self.headings, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        if self.headings:
            lines.insert(1, ["-" * min(width, 40) for width in widths])
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def html(self) -> str:
        def row(cells: Iterable[object], tag: str) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(c)}</{tag}>' for c in cells) + "</tr>"

        head = f"<thead>{row(self.headings, 'th')}</thead>" if self.headings else ""
        return f"<table>{head}<tbody>{''.join(row(cells, 'td') for cells in self.rows)}</tbody></table>"


@dataclass(frozen=True)
class Listing:
    title: str
    text: str
    # Folded in a notebook, and left out in a terminal.
    folded: bool = False
    diff: bool = False

    def plain(self) -> str:
        return "" if self.folded else "\n  ".join([self.title, *printable(self.text).splitlines()])

    def html(self) -> str:
        lines = self.text.splitlines()
        shown = [self._line(line) for line in lines[:_MOST_CODE_LINES]]
        if len(lines) > _MOST_CODE_LINES:
            shown.append(f"... and {len(lines) - _MOST_CODE_LINES:,} more lines")
        body = "\n".join(shown)
        opened = "" if self.folded else " open"
        return f"<details{opened}><summary>{escape(self.title)}</summary><pre>{body}</pre></details>"

    def _line(self, line: str) -> str:
        colour = self.diff and _DIFF_COLOURS.get(line[:1])
        return f'<span style="color:{colour}">{escape(line)}</span>' if colour else escape(line)


@dataclass(frozen=True)
class Picture:
    """Drawn only where it can be seen. `draw` returns a `plots.Chart`."""

    title: str
    draw: Callable[[], Any]

    def plain(self) -> str:
        return ""

    @staticmethod
    def possible() -> bool:
        try:
            optional("matplotlib", "A picture")
        except Error:
            return False
        return True

    def png(self) -> bytes | None:
        return self.draw()._repr_png_() if self.possible() else None

    def html(self) -> str:
        if (png := self.png()) is None:
            return Paragraph(f"{self.title}: the picture needs matplotlib. {_INSTALL}").html()
        return f'<img alt="{escape(self.title)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


Block = Paragraph | Table | Listing | Picture


def as_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, (block.plain() for block in blocks)))


def as_html(blocks: Iterable[Block]) -> str:
    return "\n".join(block.html() for block in blocks)


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None
    return hasattr(shell, "kernel")


class Displayable(ABC):
    """Shows its blocks as text or HTML. A dataclass that inherits from this needs `repr=False`."""

    @abstractmethod
    def _blocks(self) -> Iterable[Block]: ...

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_html_(self) -> str:
        return as_html(self._blocks())

    def _ipython_display_(self) -> None:
        """Pictures are outputs of their own, which code hosts show even when they strip HTML."""
        from IPython.display import display

        if not in_notebook():
            print(self)
            return
        show = functools.partial(display, raw=True)
        for pictures, group in itertools.groupby(self._blocks(), lambda block: isinstance(block, Picture)):
            blocks = list(group)
            if not pictures:
                show({"text/plain": as_text(blocks), "text/html": as_html(blocks)})
            for block in blocks:
                if isinstance(block, Picture):
                    png = block.png()
                    rich = {"image/png": base64.b64encode(png).decode()} if png else {"text/html": block.html()}
                    show({"text/plain": block.title} | rich)
