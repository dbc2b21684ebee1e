"""Reads untrusted JSON within limits on its size and depth, and writes JSON."""

import gc
import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

DEEPEST = 100
LARGEST_FILE = 2**24

_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")], _NESTING[list(b"]}")] = 1, -1


def parse(text: str, decoder: json.JSONDecoder) -> Any:
    """Decodes `text`. Any fault in it raises a JSONDecodeError, which has its line and column."""
    is_collecting = gc.isenabled()
    if text.count("[") + text.count("{") > DEEPEST:
        _check_depth(text)
        # JSON has no cycles, and the garbage collector would rescan its lists as they grow.
        gc.disable()
    try:
        return decoder.decode(text)
    except ValueError as error:
        digits = sys.get_int_max_str_digits()
        if type(error) is ValueError and (long := re.search(rf"(?<!\d)\d{{{digits}}}\d", text)):
            message = f"A number has more than {digits:,} digits"
            raise json.JSONDecodeError(message, text, long.start()) from None
        raise
    finally:
        if is_collecting:
            gc.enable()


def parse_from(text: str, start: int, decoder: json.JSONDecoder) -> tuple[Any, int]:
    """Decodes the value at `start` as `parse` would, and returns it with the position after it."""
    is_collecting = gc.isenabled()
    gc.disable()
    try:
        value, end = decoder.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):  # `parse` finds the cause and the position of these.
        parse(" " * start + text[start:], decoder)
        raise
    finally:
        if is_collecting:
            gc.enable()
    if text.count("[", start, end) + text.count("{", start, end) > DEEPEST:
        try:
            _check_depth(text[start:end])
        except json.JSONDecodeError as error:
            raise json.JSONDecodeError(error.msg, text, start + error.pos) from None
    return value, end


def _check_depth(text: str) -> None:
    """Refuses nesting beyond `DEEPEST`, with NumPy because a text may have millions of brackets.

    The decoder's RecursionError would have no position, and its depth depends on the interpreter.
    """
    # Each character stays one byte, so that a position in `codes` is one in `text`.
    unescaped = text.encode("ascii", "replace").replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
    codes = np.frombuffer(unescaped, np.uint8)
    steps = _NESTING[codes]
    steps[np.logical_xor.accumulate(codes == ord('"'))] = 0  # These are inside strings.
    # The sum passes the limit before it can overflow.
    if (is_too_deep := steps.cumsum(dtype=np.int8) > DEEPEST).any():
        message = f"It cannot be read beyond {DEEPEST} levels of nesting"
        raise json.JSONDecodeError(message, text, int(is_too_deep.argmax()))


def read_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a settings file, which may be in UTF-8, UTF-16 or UTF-32."""
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(
            f"{path} is larger than {LARGEST_FILE >> 20} MiB, the limit for settings in JSON. "
            "Check that it is the right file."
        )
    raw = path.read_bytes()
    try:
        text = re.sub("\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
        found = parse(text, json.JSONDecoder(object_pairs_hook=_without_conflicts))
    except _ConflictError as error:
        lines = [str(n) for n, line in enumerate(text.split("\n"), 1) if f'"{error}"' in line]
        raise ValueError(
            f'{path} gives "{error}" two values in one object. Keep one: see line(s) '
            f"{', '.join(lines[:10])}."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Fix or replace it.") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object. Fix or replace it.")
    return found


def write_object(path: Path, record: dict[str, Any]) -> None:
    path.write_text(json.dumps(record, indent=2) + "\n")


def newer_format(path: Path, kind: str, version: object, newest: int) -> ValueError:
    """Returns the error to raise for a file that a later version of jaxmp wrote."""
    return ValueError(
        f"{path} has {kind} format {version}, but this jaxmp reads formats up to {newest}. "
        "Upgrade jaxmp."
    )


class _ConflictError(Exception):
    """An object repeats a key with another value. The message is that key."""


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    for key, value in pairs:
        if value is not found[key] and value != found[key]:
            raise _ConflictError(key)
    return found
