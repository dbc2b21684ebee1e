"""States and checks the ranges of numeric settings.

A dataclass annotates a field with its `Range`, and `check_ranges` checks all such fields. A
function checks an argument with `Range.check`.

>>> RATE.check("dropout", 1.5)
Traceback (most recent call last):
jaxmp.utils.ranges.SettingError: dropout must be at least 0 and below 1, not 1.5.
"""

import dataclasses
import inspect
import math
import numbers
import operator
import typing
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any

INT32_MAX = 2**31 - 1


class SettingError(ValueError):
    """Says that one setting is wrong. A config file finds its line by the dotted `name`."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclasses.dataclass(frozen=True, kw_only=True)
class Range:
    """Stands for the finite numbers within some bounds.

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
        """Raises a `SettingError` unless `value` is in range. The message uses `label` if given."""
        if requirement := self._unmet_requirement(value):
            shown = repr(value) if isinstance(value, str) else value
            raise SettingError(f"{label or name} must be {requirement}, not {shown}.", name)

    def _unmet_requirement(self, value: Any) -> str | None:
        if self.whole and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
            return "a whole number"
        if value is None or isinstance(value, str):
            return "a number"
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
ZERO_STAGE = Range(at_least=1, at_most=3, whole=True)

Count = Annotated[int, COUNT]
Index = Annotated[int, INDEX]
Width = Annotated[int, dataclasses.replace(COUNT, limit=2**24)]
"""XLA can hold a weight that has one such dimension, and another that fits in an int32."""
Rate = Annotated[float, RATE]
Positive = Annotated[float, POSITIVE]


def check_ranges(
    settings: Any, prefix: str = "", label: Callable[[str], str] = str, *, skip_none: bool = False
) -> None:
    """Checks the dataclass's fields that are annotated with a `Range`, also within a tuple.

    A field's name is `prefix` plus its own, and messages call it `label(name)`. A word such as
    "auto" passes only if the annotation allows it, and so does None, unless `skip_none` is set.
    Nested dataclasses are not visited. A field that a subclass declares again keeps its range.
    """
    hints = [_annotations(cls) for cls in type(settings).__mro__]
    for field in dataclasses.fields(settings):
        name, held = prefix + field.name, getattr(settings, field.name)
        parts = [part for hint in hints for part in _flatten_hint(hint.get(field.name))]
        ranges = [part for part in parts if isinstance(part, Range)]
        takes_words = any(part is str or isinstance(part, str) for part in parts)
        takes_none = skip_none or type(None) in parts
        is_tuple = any(typing.get_origin(part) is tuple for part in parts)
        for value in held if is_tuple and isinstance(held, Collection) else [held]:
            if (value is None and takes_none) or (isinstance(value, str) and takes_words):
                continue
            for bounds in ranges:
                bounds.check(name, value, label(name))


def _annotations(cls: type) -> dict[str, Any]:
    try:
        return inspect.get_annotations(cls, eval_str=True)
    except NameError:  # A user's subclass may name a type that only a type checker imports.
        return inspect.get_annotations(cls)


def _flatten_hint(hint: Any) -> Iterator[Any]:
    yield hint
    is_alias = isinstance(hint, typing.TypeAliasType)
    for argument in [hint.__value__] if is_alias else typing.get_args(hint):
        yield from _flatten_hint(argument)
