"""Finds the nearest sizes that divide evenly, for error messages to suggest."""

import math


def multiples(value: int, unit: int) -> str:
    """Returns, as text, the positive multiples of `unit` on either side of `value`.

    >>> multiples(10, 4)
    '8 or 12'
    """
    below = value // unit * unit
    return _around(value, [n for n in (below, below + unit) if n > 0])


def divisors(value: int, total: int) -> str:
    """Returns, as text, the divisors of `total` on either side of `value`.

    >>> divisors(5, 12)
    '4 or 6'
    """
    return _around(value, all_divisors(total))


def all_divisors(total: int) -> list[int]:
    """Returns the divisors of `total`, from the smallest up.

    >>> all_divisors(36)
    [1, 2, 3, 4, 6, 9, 12, 18, 36]
    """
    low = [n for n in range(1, math.isqrt(max(total, 0)) + 1) if total % n == 0]
    return sorted({*low, *(total // n for n in low)})


def _around(value: int, options: list[int]) -> str:
    chosen = [n for n in options if n < value][-1:] + [n for n in options if n > value][:1]
    return " or ".join(map(str, chosen))
