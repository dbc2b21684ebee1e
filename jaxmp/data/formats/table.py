"""Streams the rows of CSV and TSV files as spreadsheets save them. Every cell stays a string."""

import collections
import csv
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxmp.data import records
from jaxmp.data.field_lookup import Fields
from jaxmp.data.records import Record
from jaxmp.data.remarks import EMPTY_ROWS, Remarks
from jaxmp.data.text import numbered_lines

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # In a single column, a comma is text whether or not its cell has quotes.
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[\t,;]*\n', re.IGNORECASE)  # Excel reads this.
_MARKDOWN_RULE = re.compile(r"[-:=+ ]+")
_SAMPLE_ROWS, _MOST_TITLE_ROWS = 30, 20
_QUOTES = "A cell that holds a separator, a quote or a line end goes in quotes, its own doubled."
_BEYOND_THE_HEADER = (
    "Left out cells beyond the last named column in {count} row(s), such as {first}"
)


class Layout(NamedTuple):
    """Says how a table's cells are separated, and where its header is."""

    separator: str
    header_line: int
    """This counts the lines before the header."""
    header: list[str]
    rows: list[list[str]]
    """These are the first few rows below the header, without the empty ones."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(cell.strip().strip('"') for cell in self.header)

    @property
    def is_regular(self) -> bool:
        """Returns whether there are columns, and most rows have them, as prose does not."""
        if self.rows and _MARKDOWN_RULE.fullmatch("".join(self.rows[0])) and self.separator == "|":
            return False
        alike = sum(len(row) == len(self.header) and _filled(row) > 1 for row in self.rows)
        return _filled(self.header) > 1 and 3 * alike >= 2 * len(self.rows) > 0

    @property
    def is_spaced(self) -> bool:
        """Returns whether a space follows each separator, and so belongs to no cell."""
        # A cell in quotes may follow its separator directly, since strict readers need that.
        needs_quotes = {self.separator, '"', "\n"}
        second = [x for row in self.rows[:1] for x in row[1:2] if needs_quotes.isdisjoint(x)]
        cells = [*self.header[1:], *second]
        return any(self.header[1:]) and all(cell.startswith(" ") for cell in cells if cell)


def find_header(start: str, fields: Fields) -> Layout | None:
    """Returns the layout in which a row near a file's `start` names a set of fields."""
    found = []
    for separator, rows in _samples(start):
        for index, (line, cells) in enumerate(rows[: _MOST_TITLE_ROWS + 1]):
            layout = Layout(separator, line, cells, [row for _, row in rows[index + 1 :]])
            count = len(fields.set_among(layout.names))
            # A cell that says "text" is no header if it lies right below a row that is as full.
            above_line, above = rows[index - 1] if index else (line, [])
            is_in_table = above_line == line - 1 and _filled(above) >= max(_filled(cells), 2)
            if count > 1 or (count and not is_in_table):
                found.append((layout, count))
    found.sort(key=lambda item: (item[0].header_line, -len(item[0].header)))
    if not found:
        return None
    first = found[0][0]
    if _filled(first.header) > 1:
        return first
    # A title may be a single word such as "Conversations", above the true header.
    alone = first._replace(separator=_NO_SEPARATOR) if len(first.header) == 1 else first
    return next((x for x, count in found if count > 1 or x.is_regular), alone)


def guess_header(start: str) -> Layout | None:
    """Returns the layout with the most rows of equal width, for a file with unknown columns."""
    best, most = None, 0
    for separator, rows in _samples(start):
        widths = collections.Counter(len(cells) for _, cells in rows if _filled(cells) > 1)
        for width, count in widths.most_common(1):
            index = next(n for n, (_, x) in enumerate(rows) if len(x) == width and _filled(x) > 1)
            if count > most:
                below = [cells for _, cells in rows[index + 1 :]]
                best, most = Layout(separator, *rows[index], below), count
    return best


def looks_like_a_table(start: str) -> bool:
    layout = guess_header(start)
    if layout is None or not layout.is_regular or len(layout.rows) < 2:
        return False
    # Verse and code may have as many commas in each line, but they put a space after them.
    return layout.separator != "," or not layout.is_spaced


def unknown_columns(path: Path, start: str, fields: Fields) -> ValueError:
    """Returns the error for a table in which `find_header` finds nothing."""
    if layout := guess_header(start):
        return fields.lacking(
            layout.names, f"{path}, line {layout.header_line + 1} has the columns"
        )
    first = start.strip().partition("\n")[0]
    return fields.lacking([first], f"{path} starts with the column")


def read_rows(
    path: Path, blocks: Iterator[str], layout: Layout, fields: Fields, remarks: Remarks
) -> Iterator[Record]:
    """Yields the rows below the header. They are numbered as a spreadsheet shows them."""
    names, width, is_below_header = layout.names, len(layout.header), False
    named = max(index for index, name in enumerate(names, 1) if name)

    def lacks_a_field(cells: list[str]) -> bool:
        return not fields.set_among(names[: len(cells)])

    for line, where, cells in _Rows(path, blocks, layout, remarks):
        if not _filled(cells):
            if is_below_header and fields.reports_empty_rows:
                remarks.add(EMPTY_ROWS, where)
            continue
        if line == layout.header_line:
            is_below_header = True
        elif not is_below_header:
            remarks.add("Left out {count} row(s) above a header, such as {first}", where)
        elif cells == layout.header and _filled(cells) > 1:
            remarks.add("Left out {count} row(s) that repeat a header, such as {first}", where)
        elif _filled(cells[width:]) or (len(cells) < width and lacks_a_field(cells)):
            raise ValueError(
                f"{where} has {len(cells)} cell(s), but the header has {width}. {_QUOTES}"
            )
        else:
            if len(cells) < named:
                remarks.add(
                    "Kept {count} row(s) that lack their last cells, such as {first}", where
                )
            if _filled(cells[named:]):
                remarks.add(_BEYOND_THE_HEADER, where)
            values = (*cells[:width], *[""] * (width - len(cells)))
            yield Record(names, values, where, has_cells=True)


class _Rows:
    """Iterates over (lines before the row, its place for messages, its cells)."""

    def __init__(self, path: Path, blocks: Iterator[str], layout: Layout, remarks: Remarks) -> None:
        self._path, self._layout, self._remarks = path, layout, remarks
        self._lines = (f"{line}\n" for _, line in numbered_lines(path, blocks))
        self._put_back: collections.deque[str] = collections.deque()
        self._taken: list[str] = []
        self._length, self._where = 0, str(path)
        self._has_bare_quotes = False

    def __iter__(self) -> Iterator[tuple[int, str, list[str]]]:
        layout = self._layout
        read = functools.partial(
            csv.reader, delimiter=layout.separator, skipinitialspace=layout.is_spaced, strict=True
        )
        line, row = 0, 1
        while True:
            self._where = f"{self._path}, row {row}" + f" (line {line + 1})" * (row != line + 1)
            self._taken, self._length = [], 0
            try:
                cells = next(read(iter(self._next_line, "")), None)
            except csv.Error as error:
                if line >= layout.header_line and not self._have_all_tabs(self._taken[:1]):
                    raise ValueError(
                        f"{self._where} has a quote that is not closed, or has text after it "
                        f"({error}). {_QUOTES}"
                    ) from None
                cells = self._first_line_as_it_is(is_in_table=line >= layout.header_line)
            else:
                if cells is not None and self._have_all_tabs(self._taken):
                    cells = self._tsv_row(cells)
            if cells is None:
                return
            if line or not _SEPARATOR_LINE.match(self._taken[0]):
                yield line, self._where, layout.header if line == layout.header_line else cells
                row += 1
            line += len(self._taken)

    def _next_line(self) -> str:
        line = self._put_back.popleft() if self._put_back else next(self._lines, "")
        self._length += len(line)
        if self._length > records.MOST_CHARACTERS + 1:
            raise records.too_long(self._where, "It may have a quote that is not closed.")
        if line:
            self._taken.append(line)
        return line

    def _have_all_tabs(self, lines: list[str]) -> bool:
        """Returns whether each line is a whole row of a TSV that treats quotes as text."""
        tabs = len(self._layout.header) - 1
        return self._layout.separator == "\t" and all(line.count("\t") == tabs for line in lines)

    def _tsv_row(self, cells: list[str]) -> list[str]:
        """Returns the row for `cells`, whose lines would also be whole rows if quotes were text."""
        loses_quotes = self._has_bare_quotes and any('"' in line for line in self._taken)
        if len(cells) != len(self._layout.header) or loses_quotes:
            return self._first_line_as_it_is(is_in_table=True)
        if len(self._taken) > 1:
            self._remarks.add(
                "Read {count} row(s) whose quotes join lines that could be rows too, such as "
                "{first}",
                self._where,
            )
        return cells

    def _first_line_as_it_is(self, *, is_in_table: bool) -> list[str]:
        """Splits the row's first line at every separator, and puts its other lines back."""
        first, *others = self._taken
        self._put_back.extendleft(reversed(others))
        self._taken = [first]
        if is_in_table:
            self._has_bare_quotes = True
            self._remarks.add("Read quotes as text in {count} row(s), such as {first}", self._where)
        return first.removesuffix("\n").split(self._layout.separator)


@functools.lru_cache(1)
def _samples(start: str) -> list[tuple[str, list[tuple[int, list[str]]]]]:
    """Returns each likely separator, with the first rows that are not empty and their lines."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MOST_CHARACTERS))
    declared = _SEPARATOR_LINE.match(start)
    separators = declared[1] if declared else [x for x in _SEPARATORS if x in start] or ","
    return [
        (x, list(itertools.islice(_filled_rows(start, x), bool(declared), _SAMPLE_ROWS)))
        for x in separators
    ]


def _filled_rows(start: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    lines = (match[0] for match in re.finditer(".*\n|.+", start))
    reader, line = csv.reader(lines, delimiter=separator), 0
    for cells in reader:
        if _filled(cells):
            yield line, cells
        line = reader.line_num


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())
