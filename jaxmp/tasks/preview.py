"""Shows a sample as the model gets it, with its trained tokens marked."""

import textwrap

import numpy as np

from jaxmp.data.tokenizer import Tokenizer
from jaxmp.utils.unprintable import escaped

OPEN, CLOSE = "[[", "]]"
_MOST_PARTS = 6
_KEPT_AT_EACH_END = 200
_MOST_LINES_AT_EACH_END = 5


def marked(tokenizer: Tokenizer, ids: np.ndarray, is_trained: np.ndarray) -> str:
    """Returns the sample's text, indented and shortened, with brackets around each trained part."""
    stops = np.append(np.flatnonzero(np.diff(is_trained)) + 1, len(ids))[:_MOST_PARTS].tolist()
    # A part that is decoded alone may lose its first space, so the whole text is cut instead.
    texts = [tokenizer.decode(ids[:stop].tolist()) for stop in stops]
    shown = ""
    for stop, before, text in zip(stops, ["", *texts], texts, strict=False):
        part = _shortened(texts[-1][len(before) : len(text)])
        shown += OPEN + part + CLOSE if is_trained[stop - 1] else part
    shown = "\n".join(map(escaped, shown.removesuffix("\n").split("\n")))
    if more := len(ids) - stops[-1]:
        shown += f" [... {more:,} more token(s)]"
    return textwrap.indent(shown, "  | ", lambda _: True)


def _shortened(text: str) -> str:
    start = "\n".join(text[:_KEPT_AT_EACH_END].split("\n")[:_MOST_LINES_AT_EACH_END])
    end = "\n".join(text[-_KEPT_AT_EACH_END:].split("\n")[-_MOST_LINES_AT_EACH_END:])
    hidden = len(text) - len(start) - len(end)
    short = f"{start} [... {hidden:,} characters ...] {end}"
    return min(text, short, key=len)
