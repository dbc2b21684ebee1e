"""Makes text from outside, such as a file's name or a model's output, safe to show.

Control characters would drive a terminal, and XML forbids them. A name that is not UTF-8 reaches
Python with lone surrogates, which no encoding can write.
"""

import re
import sys

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Returns `text` for a terminal, with a replacement mark for each character that is unsafe."""
    shown = _UNPRINTABLE.sub(lambda found: found[0] if found[0] in "\n\t" else "\ufffd", text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "replace").decode(encoding)


def escaped(name: str) -> str:
    r"""Returns `name` on one line, with escapes that keep similar names apart.

    >>> print(escaped("run\x01\n"))
    run\x01\n
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], name)
