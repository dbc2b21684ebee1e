"""The one way to check a setting's range."""

import dataclasses
import math
from typing import Annotated, Literal

import pytest

from jaxmp.utils.ranges import POSITIVE, Count, Rate, SettingError, check_ranges

type Scale = Annotated[float, POSITIVE] | Literal["auto"]


@dataclasses.dataclass
class Settings:
    rank: Count = 1
    dropout: Rate = 0.0
    scale: Scale = "auto"
    layers: tuple[Count, ...] | None = None
    label: str = "unchecked"


@pytest.mark.parametrize("given", [{}, {"rank": 2**31 - 1, "scale": 0.5, "layers": (1, 2)}])
def test_values_in_range_and_those_that_the_annotation_allows_pass(given):
    check_ranges(Settings(**given))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("rank", 0, "at least 1, not 0"),
        ("rank", 2**31, "at most 2,147,483,647"),
        ("rank", 2.0, "a whole number, not 2.0"),
        ("rank", True, "a whole number, not True"),
        ("rank", None, "a whole number, not None"),
        ("dropout", math.nan, "at least 0 and below 1, not nan"),
        ("dropout", None, "a number, not None"),
        ("dropout", "0.1", "a number, not '0.1'"),
        ("scale", 0, "above 0, not 0"),
        ("scale", math.inf, "finite, not inf"),
        ("layers", (1, 0), "at least 1, not 0"),
    ],
)
def test_any_other_value_is_refused_by_name(field, value, message):
    with pytest.raises(SettingError, match=f"^--x.{field} must be {message}") as caught:
        check_ranges(Settings(**{field: value}), "x.", "--{}".format)
    assert caught.value.name == f"x.{field}"


def test_a_subclass_keeps_the_ranges_whatever_its_own_annotations():
    @dataclasses.dataclass
    class Custom(Settings):
        rank: int = 2
        other: "NotImported" = None  # noqa: F821

    check_ranges(Custom())
    with pytest.raises(SettingError, match="rank must be at least 1"):
        check_ranges(Custom(rank=0))
