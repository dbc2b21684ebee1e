"""Keeps a copy of a run's tokenizer, so that the run resumes with the ids that it began with."""

from pathlib import Path

from jaxmp.data.tokenizer.base import BYTES, ROLE_TOKENS, ByteTokenizer, Tokenizer
from jaxmp.data.tokenizer.files import read_tokenizer
from jaxmp.data.tokenizer.settings import CHATS, CONFIG_FILE
from jaxmp.utils import json_text

_DOCUMENT_END = "jaxmp_document_end"
"""Only a run's copy has this setting. A copy that lacks it was written by the first release."""
_DOCUMENT_START = "jaxmp_document_start"
"""A run whose copy lacks this setting never saw a BOS."""


def is_needed(tokenizer: Tokenizer, folder: Path) -> bool:
    """Plain bytes need no copy, except to replace that of an earlier attempt in `folder`."""
    return tokenizer.identity != BYTES or bool(tokenizer.settings) or folder.exists()


def write(tokenizer: Tokenizer, folder: Path, *, chats: bool) -> None:
    """Writes the copy. `chats` says whether the run trains on conversations."""
    tokenizer.save(folder)
    config = json_text.read_object(folder / CONFIG_FILE) | {CHATS: chats}
    config |= {_DOCUMENT_START: tokenizer.document_start, _DOCUMENT_END: tokenizer.document_end}
    json_text.write_object(folder / CONFIG_FILE, config)


def read(folder: Path, identity: str, architecture: str) -> Tokenizer:
    """Returns the run's tokenizer. `identity` is the one in the run's record."""
    copy = read_tokenizer(folder, as_stored=True) if identity != BYTES or folder.exists() else None
    # A released run that started again on plain bytes has left the copy of its first attempt.
    if copy is None or (identity == BYTES and copy.identity != BYTES):
        copy = ByteTokenizer()
    else:
        copy.document_start = json_text.read_object(folder / CONFIG_FILE).get(_DOCUMENT_START)
    copy.chats = bool(copy.chats)
    return copy.fit(architecture)


def restore_endings(copy: Tokenizer, folder: Path, source: Tokenizer | None) -> None:
    """Makes `copy` end documents and samples as its run has done so far.

    `source` is the tokenizer that the run was given, if that is still at hand.
    """
    if copy.identity == BYTES:
        return
    config = json_text.read_object(folder / CONFIG_FILE)
    if _DOCUMENT_END in config:
        copy.document_end = config[_DOCUMENT_END]
        return
    copy.legacy_encoding = True
    # That release chose the document's end token before `fit` added any. The copy lists the
    # source's roles in ROLE_TOKENS' order, so the added ones start where that order first breaks.
    roles, order = [name for name in config if name in ROLE_TOKENS], list(ROLE_TOKENS)
    breaks = [n for n in range(1, len(roles)) if order.index(roles[n]) < order.index(roles[n - 1])]
    if breaks:
        ends = (copy.role(x) for x in ("eos_token", "sep_token") if x in roles[: breaks[0]])
        copy.document_end = next(ends, None)
    elif source is not None and source.document_end != source.end:
        copy.document_end = source.document_end
