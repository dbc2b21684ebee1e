"""The one way to state and check the range of a numeric setting.

A dataclass annotates a field with its `Range`, and `check_ranges` checks all such fields. A
function checks an argument with `Range.check`.

>>> RATE.check("dropout", 1.5)
Traceback (most recent call last):
jaxmp.utils.ranges.SettingError: dropout must be at least 0 and below 1, not 1.5.
"""

import dataclasses
import math
import numbers
import operator
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any

INT32_MAX = 2**31 - 1


class SettingError(ValueError):
    """One setting's value is wrong. A config file finds its line by `name`, the dotted name."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclasses.dataclass(frozen=True, kw_only=True)
class Range:
    """The finite numbers within some bounds.

    `limit` is a maximum that only an accident reaches, such as an int32's, so messages mention it
    only to those who exceed it. With `whole`, a float or a boolean is refused.
    """

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    limit: int | None = None
    whole: bool = False

    def check(self, name: str, value: Any, label: str | None = None) -> None:
        """Raises a `SettingError` unless `value` is in range. It calls the setting `label`."""
        if requirement := self._unmet(value):
            shown = repr(value) if isinstance(value, str) else value
            raise SettingError(f"{label or name} must be {requirement}, not {shown}.", name)

    def _unmet(self, value: Any) -> str | None:
        if self.whole and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
            return "a whole number"
        bounds = [
            (f"{words} {bound}", holds(value, bound))
            for words, bound, holds in (
                ("at least", self.at_least, operator.ge),
                ("above", self.above, operator.gt),
                ("at most", self.at_most, operator.le),
                ("below", self.below, operator.lt),
            )
            if bound is not None
        ]
        if not all(holds for _, holds in bounds):
            return " and ".join(words for words, _ in bounds)
        if self.limit is not None and value > self.limit:
            return f"at most {self.limit:,}"
        return None if abs(value) < math.inf else "finite"


COUNT = Range(at_least=1, limit=INT32_MAX, whole=True)
INDEX = Range(at_least=0, limit=INT32_MAX, whole=True)
POSITIVE = Range(above=0)
NON_NEGATIVE = Range(at_least=0)
RATE = Range(at_least=0, below=1)

Count = Annotated[int, COUNT]
Index = Annotated[int, INDEX]
Width = Annotated[int, dataclasses.replace(COUNT, limit=2**24)]
"""A weight of this width, and of any other that fits in an int32, is an array that XLA can hold."""
Rate = Annotated[float, RATE]


def check_ranges(settings: Any, prefix: str = "", label: Callable[[str], str] = str) -> None:
    """Checks the dataclass's fields that are annotated with a `Range`, also within a tuple.

    A field's name is `prefix` and its own, and messages call it `label(name)`. None and words such
    as "auto" have no range. Nested dataclasses are not visited.
    """
    hints = typing.get_type_hints(type(settings), include_extras=True)
    for field in dataclasses.fields(settings):
        name, held = prefix + field.name, getattr(settings, field.name)
        for bounds in _ranges_in(hints[field.name]):
            for value in held if isinstance(held, tuple | list) else [held]:
                if value is not None and (bounds.whole or not isinstance(value, str)):
                    bounds.check(name, value, label(name))


def _ranges_in(hint: Any) -> Iterator[Range]:
    for argument in typing.get_args(hint):
        yield from [argument] if isinstance(argument, Range) else _ranges_in(argument)
