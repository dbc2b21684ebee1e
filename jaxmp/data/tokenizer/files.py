"""Reads a tokenizer's folder as transformers' AutoTokenizer does, or refuses it."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from jaxmp.data.text import read_text
from jaxmp.data.tokenizer.base import (
    BYTES,
    BYTES_FOR,
    CONFIG_FILE,
    KNOWN_NAMES,
    WHOLE_FILE,
    ByteTokenizer,
    NoTokenizerError,
    Tokenizer,
)
from jaxmp.data.tokenizer.classes import BERT, GENERIC, GPT2, TokenizerClass, choose_class
from jaxmp.data.tokenizer.hugging_face import HuggingFaceTokenizer
from jaxmp.data.tokenizer.settings import TokenizerSettings, check_followed
from jaxmp.utils import extras, hub
from jaxmp.utils.paths import local_path

_LONGEST_FILE = 2**28
"""In characters."""


def read_tokenizer(name: hub.Name, *, as_stored: bool = False) -> Tokenizer:
    """Reads "bytes", a hub name, a folder, or a tokenizer.json with the settings beside it.

    With `as_stored`, the tokenizer.json is taken as it is, whichever class the folder names.
    """
    path = local_path(Path(name))
    if name == BYTES or (isinstance(name, str) and name.lower() == BYTES and not path.exists()):
        return ByteTokenizer()
    where = str(path.resolve()) if path.exists() else os.fspath(name)
    repository = hub.Repository(path.parent if path.is_file() else name)
    config = repository.settings(CONFIG_FILE) or {}
    files = [path] if path.is_file() else _vocabulary_files(repository, config)
    stored = _opened(files)
    try:
        kind = _class_of(repository, config, files, stored, is_named=path.is_file())
        settings = TokenizerSettings(repository, config, kind, stored)
        backend = stored if as_stored or kind.build is None else kind.build(stored, settings.values)
        settings.add_tokens_to(backend)
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(
            f"The tokenizer {where} has a setting or an added token of the wrong type ({error}). "
            f"Mend {CONFIG_FILE}, special_tokens_map.json or added_tokens.json."
        ) from None
    if not as_stored:
        check_followed(config, backend, where)
    tokenizer = HuggingFaceTokenizer(where, backend, settings.to_keep(), kind)
    return _as_bytes(tokenizer, config.get("jaxmp_bytes_for")) or tokenizer


def _vocabulary_files(repository: hub.Repository, config: dict[str, Any]) -> list[Path]:
    """Where a folder has the files of both older kinds, those of the class that it names count."""
    named = choose_class(str(config.get("tokenizer_class")), None)
    older = sorted((BERT.files, GPT2.files), key=lambda names: not named or names != named.files)
    for names in ((WHOLE_FILE,), *older):
        if len(files := list(filter(None, map(repository.find, names)))) == len(names):
            return files
    raise NoTokenizerError(
        repository.missing(
            WHOLE_FILE, "Name a tokenizer with --tokenizer: a hub name, a folder, or bytes."
        )
    )


def _opened(files: list[Path]) -> Any:
    """The library gets copies in UTF-8: it would take a byte-order mark for part of a token."""
    library, names = extras.require("tokenizers"), tuple(file.name for file in files)
    with tempfile.TemporaryDirectory() as folder:
        copies = [os.path.join(folder, name) for name in names]
        for file, copy in zip(files, copies, strict=True):
            Path(copy).write_text(read_text(file, _LONGEST_FILE), "utf-8")
        try:
            if names == BERT.files:
                return library.Tokenizer(library.models.WordPiece.from_file(*copies))
            if names == GPT2.files:
                stored = library.Tokenizer(library.models.BPE.from_file(*copies))
                stored.pre_tokenizer = library.pre_tokenizers.ByteLevel()
                return stored
            return library.Tokenizer.from_file(*copies)
        except Exception as error:  # The library raises no narrower kind.
            raise ValueError(f"{files[0]} is not a tokenizer: {error}. Replace it.") from None


def _class_of(
    repository: hub.Repository,
    config: dict[str, Any],
    files: list[Path],
    stored: Any,
    *,
    is_named: bool,
) -> TokenizerClass:
    """Returns the class that reads `files`. If none can, a file that `is_named` is generic."""
    names = tuple(file.name for file in files)
    older = {BERT.files: BERT, GPT2.files: GPT2}.get(names)
    is_the_folders = older is not None or names == (WHOLE_FILE,)
    model = (repository.settings("config.json") if is_the_folders else None) or {}
    name = config.get("tokenizer_class") or model.get("tokenizer_class")
    kind = choose_class(name, model_type := model.get("model_type"))
    if older and name is None and model_type is None:
        return older
    if kind and (kind.can_read(stored) or (kind is GENERIC and not older)):
        return kind
    if is_named and not older:
        return GENERIC
    if kind is None and config.get("auto_map") and not older:
        warnings.warn(
            f"The tokenizer {repository.name} has an auto_map, but jaxmp runs none of the code "
            f"that comes with it. Its {WHOLE_FILE} is used as it is, which may give other ids.",
            stacklevel=2,
        )
        return GENERIC
    given = {"tokenizer_class": name, "model_type": model_type}
    chosen = " and ".join(f"the {key} {x}" for key, x in given.items() if x)
    cause = f"which does not suit its {names[0]}" if kind else "which jaxmp cannot reproduce"
    fix = "Use another --tokenizer."
    if not older:
        fix = f"To use its {WHOLE_FILE} as it is, give that file as --tokenizer: {files[0]}"
    raise ValueError(f"The tokenizer {repository.name} has {chosen}, {cause}. {fix}")


def _as_bytes(tokenizer: Tokenizer, family: str | None) -> Tokenizer | None:
    """Returns the byte tokenizer that was exported for `family`, unless its tokens changed."""
    if family is None:
        return None
    plain = ByteTokenizer().fit({name: key for key, name in BYTES_FOR.items()}[family])
    has_same_roles = all(plain.role(role) == tokenizer.role(role) for role in KNOWN_NAMES)
    if not has_same_roles or plain.added_tokens != tokenizer.added_tokens:
        return None
    written = plain.config_for_transformers()
    plain.settings = {name: x for name, x in tokenizer.settings.items() if written.get(name) != x}
    return plain
