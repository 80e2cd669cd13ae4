"""Reading CSV as spreadsheets save it."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain

from pagedllm.cli.entries import Entry
from pagedllm.errors import InvalidRequestError

_DELIMITERS = ",;\t|"
_HINT = re.compile(r"sep=(.)\s*")  # a first line that tells Excel the delimiter
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_LONGEST_CELL = 2**31 - 1


class Table:
    """Its delimiter is the one that makes `column` a name in the first row. If all do, it is the `likeliest`."""

    def __init__(
        self, name: str, texts: Callable[[], Iterator[str]], column: str, delimiter: str | None, likeliest: str
    ) -> None:
        self._name, self._texts, self._spaced = name, texts, False
        csv.field_size_limit(_LONGEST_CELL)
        hint = _HINT.fullmatch(next(texts(), ""))
        headers = {each: self._header(each) for each in delimiter or (hint[1] if hint else likeliest + _DELIMITERS)}
        fitting = [each for each, header in headers.items() if _places(header, column)]
        self._delimiter = max(fitting or headers, key=lambda each: len(headers[each]))
        header = headers[self._delimiter]
        self._spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])  # typed as "a, b"
        self._cells = self._header(self._delimiter)
        if _UNDECODED.search("".join(self._cells)):  # such a name would be copied to every result
            raise InvalidRequestError(
                f"The first row of {name} cannot be decoded. Give its --encoding, such as cp1252."
            )
        self._names = [cell.strip() for cell in self._cells]
        if len(places := _places(self._cells, column)) != 1:
            raise InvalidRequestError(
                f'The first row of {name} must name one column "{column}", but has {str(self._names)[:300]}. '
                "Give the prompts' --column, or put the columns' names in the first row."
            )
        if twice := [each for each in self._names if each and self._names.count(each) > 1]:
            raise InvalidRequestError(f'{name} has two columns named "{twice[0]}". Rename one.')
        self._place = places[0]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Numbered as a spreadsheet shows them. Files that were joined have the header more than once."""
        rows = self._rows(self._delimiter, strict=True)
        next(rows)
        header = [name.casefold() for name in self._names]
        for number, cells in rows:
            own = [cell.strip().casefold() for cell in cells]
            if len(header) == 1 or sorted(own) != sorted(header):
                yield number, cells
            elif own != header:
                raise InvalidRequestError(
                    f"Row {number} of {self._name} has the columns' names again, in another order, as when files are "
                    "joined. Give them all the same order."
                )

    def entry(self, cells: list[str]) -> Entry:
        if len(cells) != len(self._names):
            return Entry(
                {},
                problem=f"It has {len(cells)} cells, but the first row has {len(self._names)}. Put double quotes "
                f"around a cell that holds {self._delimiter!r} or a line break, or give another --delimiter.",
            )
        fields = {
            name or f"column {place + 1}": cell
            for place, (name, cell) in enumerate(zip(self._names, cells, strict=True))
            if place != self._place and (name or cell)
        }
        if not cells[self._place].strip():
            return Entry(fields, problem=f'Its "{self._names[self._place]}" is empty.')
        return Entry(fields, "prompt", cells[self._place])

    def _header(self, delimiter: str) -> list[str]:
        return next(self._rows(delimiter, strict=False), (0, []))[1]

    def _rows(self, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
        texts = self._texts()
        if not _HINT.fullmatch(first := next(texts, "")):
            texts = chain([first], texts)
        reader, number = csv.reader(texts, delimiter=delimiter, skipinitialspace=self._spaced, strict=strict), 0
        try:
            for number, cells in enumerate(reader, 1):
                if any(cell.strip() for cell in cells):
                    yield number, cells
        except csv.Error as error:
            raise InvalidRequestError(
                f"Row {number + 1} of {self._name} is not valid CSV: {error}. A cell that begins with a double quote "
                "must end with one, and a double quote inside it is written twice."
            ) from None


def _places(header: list[str], column: str) -> list[int]:
    """Case counts only where it tells two columns apart."""
    exact = [place for place, cell in enumerate(header) if cell.strip() == column]
    return exact or [place for place, cell in enumerate(header) if cell.strip(' "').casefold() == column.casefold()]
