"""Tokenizers: UTF-8 bytes, and those of Hugging Face."""

import abc
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxmp import hub

BYTES, BYTE_VOCABULARY = "bytes", 256

_KNOWN_NAMES = {  # For each of transformers' roles. The first is added where a model needs one.
    "pad_token": ("<pad>", "[PAD]"),
    "eos_token": ("</s>", "<|endoftext|>"),
    "bos_token": ("<|endoftext|>",),
    "unk_token": ("<unk>", "[UNK]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("[MASK]", "<mask>"),
}
_NEEDED_ROLES = {
    "gpt": (),
    "t5": ("pad_token", "eos_token"),
    "bert": ("pad_token", "cls_token", "sep_token", "mask_token"),
}
_SENTINELS = tuple(f"<extra_id_{n}>" for n in range(100))


class Tokenizer(abc.ABC):
    """Turns text into ids and back. It adds no special token to a text."""

    size: int
    """One more than the largest id."""
    identity: str
    """Equal for tokenizers that have one vocabulary."""
    document_end: int | None = None
    """Follows each document of a corpus. Without one, documents end in a line feed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._roles: dict[str, str] = {}
        self._family = "gpt"
        self._kept_settings: dict[str, Any] = {}

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def encode_many(self, texts: list[str]) -> list[np.ndarray]: ...

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def id_of(self, token: str) -> int | None:
        """Of a special token."""

    @abc.abstractmethod
    def _add(self, tokens: list[str]) -> None: ...

    @abc.abstractmethod
    def _as_hugging_face(self) -> Any:
        """A `tokenizers.Tokenizer` of our own, with the same ids."""

    @property
    def end(self) -> int | None:
        """The token that ends an output."""
        return self.role("eos_token" if "eos_token" in self._roles else "sep_token")

    @property
    def sentinels(self) -> list[int]:
        """T5's stand-ins for spans, in the order of their use."""
        return [found for found in map(self.id_of, _SENTINELS) if found is not None]

    def described(self) -> dict[str, str]:
        """As runs and prepared data record it."""
        return {"name": self.name, "identity": self.identity}

    def role(self, name: str) -> int | None:
        """The id of the "mask_token", "pad_token" or the like."""
        return self.id_of(self._roles[name]) if name in self._roles else None

    def needed(self, role: str) -> int:
        if (found := self.role(role)) is None:
            raise ValueError(f"The tokenizer {self.name} has no {role}. Call fit with the family.")
        return found

    def fit(self, family: str) -> Self:
        """Adds, after the vocabulary, the special tokens that a model family needs and we lack."""
        lacking = {r: _KNOWN_NAMES[r][0] for r in _NEEDED_ROLES[family] if r not in self._roles}
        sentinels = _SENTINELS if family == "t5" and not self.sentinels else ()
        self._add([*lacking.values(), *sentinels])
        self._roles |= lacking
        self._family = family
        return self

    def save(self, folder: Path) -> None:
        """Writes the files that transformers' AutoTokenizer reads."""
        backend = self._as_hugging_face()
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **self._roles}
        settings |= {"clean_up_tokenization_spaces": False, **self._kept_settings}
        if self.identity == BYTES:
            settings["jaxmp_bytes_for"] = self._family
        if self._family != "gpt":
            backend.post_processor = self._template()
        elif backend.num_special_tokens_to_add(False):
            backend.post_processor = None
        inputs = ["input_ids", *["token_type_ids"] * (self._family == "bert"), "attention_mask"]
        backend.save(str(folder / "tokenizer.json"))
        hub.write_json(folder / "tokenizer_config.json", settings | {"model_input_names": inputs})

    def _template(self) -> Any:
        """Frames a text as the family's batches do."""
        roles = ("eos_token",) if self._family == "t5" else ("cls_token", "sep_token")
        *start, end = names = [self._roles[role] for role in roles]
        second = ":1" if self._family == "bert" else ""
        return hub.require("tokenizers.processors").TemplateProcessing(
            [*start, "$A", end],
            [*start, "$A", end, f"$B{second}", end + second],
            [(name, self.id_of(name)) for name in names],
        )


class ByteTokenizer(Tokenizer):
    """Each UTF-8 byte is a token. Special tokens count from 256, and only prompts can name them."""

    identity = BYTES

    def __init__(self) -> None:
        super().__init__(BYTES)
        self._added: dict[str, int] = {}
        self.size = BYTE_VOCABULARY

    def fit(self, family: str) -> Self:
        """Runs record no ids, so those of the special tokens depend on the family alone."""
        self._added, self._roles, self.size = {}, {}, BYTE_VOCABULARY
        return super().fit(family)

    def encode(self, text: str) -> list[int]:
        pieces = re.split(r"(<[/\w]+>|\[\w+\])", text)
        return [x for p in pieces for x in ([self._added[p]] if p in self._added else p.encode())]

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [bytes([x]) for x in range(BYTE_VOCABULARY)] + [x.encode() for x in self._added]
        return b"".join(pieces[x] for x in ids).decode(errors="replace")

    def id_of(self, token: str) -> int | None:
        return self._added.get(token)

    def _add(self, tokens: list[str]) -> None:
        self._added |= {token: number for number, token in enumerate(tokens, self.size)}
        self.size += len(tokens)

    def _as_hugging_face(self) -> Any:
        library = hub.require("tokenizers")
        # With no letter in the vocabulary, every one falls back on its bytes.
        vocabulary = {f"<0x{x:02X}>": x for x in range(BYTE_VOCABULARY)}
        backend = library.Tokenizer(library.models.BPE(vocabulary, [], byte_fallback=True))
        backend.decoder = library.decoders.Sequence(
            [library.decoders.ByteFallback(), library.decoders.Fuse()]
        )
        backend.add_special_tokens(list(self._added))
        return backend


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, backend: Any, settings: dict[str, Any]) -> None:
        super().__init__(name)
        self._backend = backend
        backend.no_truncation()
        backend.no_padding()
        vocabulary = sorted(backend.get_vocab(with_added_tokens=False).items())
        self.identity = hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()
        special = {token.content for token in backend.get_added_tokens_decoder().values()}
        for role, known in _KNOWN_NAMES.items():
            given = settings.get(role)
            given = given.get("content") if isinstance(given, dict) else given
            if isinstance(given, str) and self.id_of(given) is not None:
                self._roles[role] = given
            elif found := [token for token in known if token in special]:
                self._roles[role] = found[0]
        self._add([token for token in self._roles.values() if token not in special])
        self.document_end = self.end
        self._kept_settings = {k: settings[k] for k in ("model_max_length",) if k in settings}

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def _add(self, tokens: list[str]) -> None:
        self._backend.add_special_tokens(tokens)
        self.size = max(self._backend.get_vocab().values()) + 1

    def _as_hugging_face(self) -> Any:
        return hub.require("tokenizers").Tokenizer.from_str(self._backend.to_str())


class NoTokenizerError(FileNotFoundError):
    """The source has none, as opposed to a damaged one."""


def read_tokenizer(name: hub.Name) -> Tokenizer:
    """ "bytes", a hub name, a folder, or a tokenizer.json."""
    if name == BYTES:
        return ByteTokenizer()
    file = Path(name).expanduser()
    repository = hub.Repository(file.parent if file.is_file() else name)
    settings = repository.settings("tokenizer_config.json") or {}
    if family := settings.get("jaxmp_bytes_for"):
        return ByteTokenizer().fit(family)
    if "tokenizer_class" not in settings or not settings.keys() & _KNOWN_NAMES:
        settings = (repository.settings("special_tokens_map.json") or {}) | settings
    backend = _backend(repository, file if file.is_file() else None, settings)
    return HuggingFaceTokenizer(
        str(file.resolve()) if file.exists() else os.fspath(name), backend, settings
    )


def _backend(repository: hub.Repository, file: Path | None, settings: dict[str, Any]) -> Any:
    library = hub.require("tokenizers")
    if file := file or repository.find("tokenizer.json"):
        backend = _opened(file, lambda: library.Tokenizer.from_file(str(file)))
        splits = library.pre_tokenizers
        is_t5 = str(settings.get("tokenizer_class")).startswith("T5")
        if is_t5 and isinstance(backend.pre_tokenizer, splits.Metaspace):
            # Flan-T5's file would make a token of a space before a sentinel or the end, as
            # neither SentencePiece nor transformers does.
            backend.pre_tokenizer = splits.Sequence(
                [splits.WhitespaceSplit(), backend.pre_tokenizer]
            )
        return backend
    if file := repository.find("vocab.txt"):
        lowercase = settings.get("do_lower_case", True)
        options = {"lowercase": lowercase, "strip_accents": settings.get("strip_accents")}
        return _opened(file, lambda: library.BertWordPieceTokenizer(str(file), **options))
    if (file := repository.find("vocab.json")) and (merges := repository.find("merges.txt")):
        settings.setdefault("eos_token", "<|endoftext|>")
        options = {"add_prefix_space": settings.get("add_prefix_space", False)}
        return _opened(
            file, lambda: library.ByteLevelBPETokenizer(str(file), str(merges), **options)
        )
    raise NoTokenizerError(
        repository.missing(
            "tokenizer.json", "Name a tokenizer with --tokenizer: a hub name, a folder, or bytes."
        )
    )


def _opened(file: Path, read: Any) -> Any:
    try:
        return hub.require("tokenizers").Tokenizer.from_str(read().to_str())
    except Exception as error:  # The library raises no narrower kind.
        raise ValueError(f"{file} is not a tokenizer: {error}. Replace it.") from None
