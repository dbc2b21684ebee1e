"""Tokenizes the texts of a record to classify, within what the model expects around them.

The result is five parts, of which the second and the fourth are the texts. For BERT they are
"[CLS]", the text, "[SEP]", any second text and its "[SEP]". For a model that writes the label they
are the pieces of a prompt template. Only the texts are ever cut, so a prompt keeps its ending.
"""

import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from jaxmp.data.tokenizer import Tokenizer

type Parts = Sequence[np.ndarray]
type Frame = Callable[[Sequence[tuple[str, ...]]], list[Parts]]
"""It takes the texts of some records, all of which have the same number of them."""

PARTS = 5
_FIELDS = ("{text}", "{second}")
_FIELD = re.compile(r"(\{text\}|\{second\})")
_NOTHING = np.zeros(0, np.int32)


def default_template(texts: int) -> str:
    return "Text: {text}\n" + "Second text: {second}\n" * (texts - 1) + "Label:"


def between_separators(tokenizer: Tokenizer, records: Sequence[tuple[str, ...]]) -> list[Parts]:
    start, end = (np.array([tokenizer.required_role(x)]) for x in ("cls_token", "sep_token"))
    columns = [tokenizer.encode_many(list(texts)) for texts in zip(*records, strict=True)]
    return [
        (start, first, end, *((*second, end) if second else (_NOTHING, _NOTHING)))
        for first, *second in zip(*columns, strict=True)
    ]


def in_template(
    tokenizer: Tokenizer,
    template: str | None,
    ends: tuple[int | None, int | None],
    records: Sequence[tuple[str, ...]],
) -> list[Parts]:
    """Tokenizes each prompt as a whole. `ends` are any tokens to put before and after it."""
    count = len(records[0])
    pieces = _pieces(default_template(count) if template is None else template, count)
    filled = [
        [texts[_FIELDS.index(x)] if n % 2 else x for n, x in enumerate(pieces)] for texts in records
    ]
    before, after = (_NOTHING if token is None else np.array([token]) for token in ends)
    found: list[Parts] = []
    encoded = tokenizer.encode_with_offsets(["".join(texts) for texts in filled])
    for texts, (ids, offsets) in zip(filled, encoded, strict=True):
        cuts = list(itertools.accumulate(map(len, texts[:-1])))
        first, *inner, last = np.split(ids, np.searchsorted([x[1] for x in offsets], cuts, "right"))
        if not np.array_equal(first[:1], before):  # The template may spell that token out.
            first = np.concatenate([before, first])
        found.append((first, *inner, np.concatenate([last, after]), _NOTHING, _NOTHING)[:PARTS])
    return found


def _pieces(template: str, texts: int) -> list[str]:
    pieces = _FIELD.split(template)
    if sorted(pieces[1::2]) != sorted(wanted := _FIELDS[:texts]):
        fix = "Correct it." if texts == 2 else "Correct it, or name a --second-text-field."
        raise ValueError(
            f"The records have {texts} text(s), so --prompt-template must have "
            f"{' and '.join(wanted)} once, and no other field. It is {template!r}. {fix}"
        )
    return pieces


def cut_to(parts: Parts, room: int) -> list[np.ndarray]:
    """Drops tokens from the end of the longer text until all fit `room`, as transformers does."""
    start, first, middle, second, end = parts
    room -= len(start) + len(middle) + len(end)
    shorter = min(len(first), len(second), room // 2)
    kept = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
    return [start, first[: kept[0]], middle, second[: kept[1]], end]
