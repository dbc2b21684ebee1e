"""Reads a tokenizer's folder as transformers' AutoTokenizer does, or refuses it."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from jaxmp.data.text import read_text
from jaxmp.data.tokenizer import base
from jaxmp.data.tokenizer.base import BYTES, ByteTokenizer, Tokenizer
from jaxmp.data.tokenizer.classes import BERT, GENERIC, GPT2, GPT_NEOX, TokenizerClass, choose_class
from jaxmp.data.tokenizer.hugging_face import HuggingFaceTokenizer
from jaxmp.data.tokenizer.settings import (
    CHATS,
    CONFIG_FILE,
    TOKENIZER_FILE,
    TokenizerSettings,
    check_followed,
)
from jaxmp.utils import extras, hub
from jaxmp.utils.paths import local_path

_MOST_CHARACTERS = 2**28
_SENTENCEPIECE_FILE = "tokenizer.model"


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
    stored = _load(files)
    try:
        cls = _class_of(repository, config, files, stored, is_named=path.is_file())
        settings = TokenizerSettings(repository, config, cls, stored)
        backend = stored if as_stored or cls.build is None else cls.build(stored, settings.values)
        settings.add_tokens_to(backend)
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(
            f"The tokenizer {where} has a setting or an added token of the wrong type ({error}). "
            f"Fix {CONFIG_FILE}, special_tokens_map.json or added_tokens.json."
        ) from None
    if not as_stored:
        check_followed(config, backend, where)
    tokenizer = HuggingFaceTokenizer(where, backend, settings.to_keep(), cls)
    if cls is not GPT_NEOX:  # That class discards the file's post-processor.
        tokenizer.document_start = _start_token(tokenizer, stored, config, files)
    found = _as_bytes(tokenizer, config.get("jaxmp_bytes_for")) or tokenizer
    found.chats = config.get(CHATS)
    return found


def _start_token(
    tokenizer: Tokenizer, stored: Any, config: dict[str, Any], files: list[Path]
) -> int | None:
    """Returns the BOS that transformers adds. Beside a tokenizer.json it ignores add_bos_token."""
    bos = tokenizer.role("bos_token")
    if tuple(file.name for file in files) in (BERT.files, GPT2.files):
        return bos if config.get("add_bos_token") else None
    if stored.post_processor is None:
        return None
    library = extras.require("tokenizers")
    probe = library.Tokenizer(library.models.WordLevel({"a": 0}, "a"))
    probe.post_processor = stored.post_processor
    framed = probe.encode("a")
    if framed.special_tokens_mask[:2] != [1, 0]:
        return None
    # An encoder's [CLS] is no BOS.
    return framed.ids[0] if framed.ids[0] == bos or len(framed) == 2 else None


def _vocabulary_files(repository: hub.Repository, config: dict[str, Any]) -> list[Path]:
    """Returns tokenizer.json, or else older vocabulary files, preferring the named class's."""
    named = choose_class(str(config.get("tokenizer_class")), None)
    older = sorted((BERT.files, GPT2.files), key=lambda names: not named or names != named.files)
    for names in ((TOKENIZER_FILE,), *older):
        if len(files := list(filter(None, map(repository.find, names)))) == len(names):
            return files
    fix = "Name a tokenizer with --tokenizer: a hub name, a folder, or bytes."
    if repository.find(_SENTENCEPIECE_FILE):
        raise base.NoTokenizerError(
            f"{repository.name} has only SentencePiece's {_SENTENCEPIECE_FILE}, which jaxmp does "
            f"not read. To get a {TOKENIZER_FILE}, load it with transformers' AutoTokenizer and "
            f"call save_pretrained. {fix}"
        )
    raise base.NoTokenizerError(repository.missing(TOKENIZER_FILE, fix))


def _load(files: list[Path]) -> Any:
    """Loads UTF-8 copies, since the library would take a byte-order mark for part of a token."""
    library, names = extras.require("tokenizers"), tuple(file.name for file in files)
    with tempfile.TemporaryDirectory() as folder:
        copies = [os.path.join(folder, name) for name in names]
        for file, copy in zip(files, copies, strict=True):
            Path(copy).write_text(read_text(file, _MOST_CHARACTERS), "utf-8")
        try:
            if names == BERT.files:
                return library.Tokenizer(library.models.WordPiece.from_file(*copies))
            if names == GPT2.files:
                stored = library.Tokenizer(library.models.BPE.from_file(*copies))
                stored.pre_tokenizer = library.pre_tokenizers.ByteLevel()
                return stored
            return library.Tokenizer.from_file(*copies)
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(f"{files[0]} is not a tokenizer: {error}. Replace it.") from None


def _class_of(
    repository: hub.Repository,
    config: dict[str, Any],
    files: list[Path],
    stored: Any,
    *,
    is_named: bool,
) -> TokenizerClass:
    """Returns the class that reads `files`. If none can, a file given by name is generic."""
    if "jaxmp_bytes_for" in config:  # Bytes stay bytes beside a model type with a class of its own.
        return GENERIC
    names = tuple(file.name for file in files)
    older = {BERT.files: BERT, GPT2.files: GPT2}.get(names)
    is_default_file = older is not None or names == (TOKENIZER_FILE,)
    model = (repository.settings("config.json") if is_default_file else None) or {}
    name = config.get("tokenizer_class") or model.get("tokenizer_class")
    cls = choose_class(name, model_type := model.get("model_type"))
    if older and name is None and model_type is None:
        return older
    if cls and (cls.can_read(stored) or (cls is GENERIC and not older)):
        return cls
    if is_named and not older:
        return GENERIC
    if cls is None and config.get("auto_map") and not older:
        warnings.warn(
            f"The tokenizer {repository.name} has an auto_map, but jaxmp runs none of the code "
            f"that comes with it. Its {TOKENIZER_FILE} is used as it is, which may give other ids.",
            stacklevel=2,
        )
        return GENERIC
    given = {"tokenizer_class": name, "model_type": model_type}
    chosen = " and ".join(f"the {key} {x}" for key, x in given.items() if x)
    cause = f"which does not suit its {names[0]}" if cls else "which jaxmp cannot reproduce"
    fix = "Use another --tokenizer."
    if not older:
        fix = f"To use its {TOKENIZER_FILE} as it is, give that file as --tokenizer: {files[0]}"
    raise ValueError(f"The tokenizer {repository.name} has {chosen}, {cause}. {fix}")


def _as_bytes(tokenizer: Tokenizer, bytes_for: str | None) -> Tokenizer | None:
    """Returns the byte tokenizer that `tokenizer` is an export of, unless its tokens changed."""
    if bytes_for is None:
        return None
    architectures = {needs.bytes_for: name for name, needs in base.NEEDS.items()}
    plain = ByteTokenizer().fit(architectures[bytes_for])
    has_same_roles = all(plain.role(role) == tokenizer.role(role) for role in base.ROLE_TOKENS)
    if not has_same_roles or plain.added_tokens != tokenizer.added_tokens:
        return None
    written = plain.config_for_transformers()
    plain.settings = {name: x for name, x in tokenizer.settings.items() if written.get(name) != x}
    return plain
