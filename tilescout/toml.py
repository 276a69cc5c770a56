"""Read TOML with limits on nesting and on integers, and find the line numbers that tomllib does not keep."""

import bisect
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from tilescout.errors import Error
from tilescout.tables import MOST_DEPTH, File, levels

_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\[\s\S]|[^"\\]++|"(?!""))*+"{0,5}|' r"'''(?:[^']++|'(?!''))*+'{0,5}|" r'"(?:\\.|[^"\\\n]++)*+"?|'
    r"'[^'\n]*+'?|#.*"
)  # fmt: skip
# tomllib takes quadratic time over the parts of a dotted key.
_DEEP_KEY = re.compile(rf'(?:\.[ \t]*+[\w"-]++[ \t]*+){{{MOST_DEPTH}}}')
_KEY = re.compile(r'^[ \t]*+(\[*+)[ \t]*+"?([\w-]++)', re.MULTILINE)
_ITEM = re.compile(r'\{[^{}]*+\}|"[\w-]*+"')


def parse(text: str, path: File, error: type[Error] = Error) -> dict[str, Any]:
    too_deep = error(f"{path} nests tables or lists too deeply: the limit is {MOST_DEPTH} levels.")
    if _DEEP_KEY.search(_without_strings(text)):
        raise too_deep
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as problem:
        raise error(f"{path} is not valid TOML: {problem}{_quoted_line(text, str(problem))}") from None
    for depth, values in enumerate(levels(document)):
        if depth > MOST_DEPTH:
            raise too_deep
        if any(isinstance(value, int) and value.bit_length() > 64 for value in values):
            raise error(f"{path} is not valid TOML: it has an integer of more than 64 bits.")
    return document


class Lines:
    """Where a valid document's top-level keys and their items are."""

    def __init__(self, text: str) -> None:
        self._text = _without_strings(text)
        self._ends = [found.start() for found in re.finditer("\n", self._text)]
        self._keys: dict[str, list[re.Match[str]]] = {}
        for found in _KEY.finditer(self._text):
            self._keys.setdefault(found[2], []).append(found)

    def of_key(self, key: str) -> int:
        return self._line(self._keys[key][0]) if key in self._keys else 1

    def of_items(self, key: str) -> Iterator[int]:
        """The line of each table or text that a key lists, followed endlessly by the key's own line."""
        if found := self._keys.get(key):
            headers = [each for each in found if each[1]]
            yield from map(self._line, headers or _ITEM.finditer(self._text, found[0].end() + 1))
        while True:
            yield self.of_key(key)

    def _line(self, found: re.Match[str]) -> int:
        return bisect.bisect_left(self._ends, found.start()) + 1


def _without_strings(text: str) -> str:
    """The same lines without comments, and with every string empty unless it is one word, as a key may be."""

    def blank(found: re.Match[str]) -> str:
        word = found[0][1:-1] if found[0][1:-1].isidentifier() else ""
        return "" if found[0][0] == "#" else f'"{word}"' + "\n" * found[0].count("\n")

    return _STRING_OR_COMMENT.sub(blank, text)


def _quoted_line(text: str, problem: str) -> str:
    """tomllib gives a line's number, and the line itself shows the key."""
    number = problem.rpartition("at line ")[2].partition(",")[0]
    return ": " + text.split("\n")[int(number) - 1].strip()[:80] if number.isdigit() else ""
