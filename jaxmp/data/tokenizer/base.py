"""What a tokenizer does, and the one whose tokens are bytes."""

import abc
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxmp.data.tokenizer.classes import GENERIC
from jaxmp.utils import extras, json_text

BYTES, BYTE_VOCABULARY = "bytes", 256
WHOLE_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"

KNOWN_NAMES = {  # For each of transformers' roles. The first is added where a model needs one.
    "pad_token": ("<pad>", "[PAD]"),
    "eos_token": ("</s>", "<|endoftext|>"),
    "bos_token": ("<|endoftext|>",),
    "unk_token": ("<unk>", "[UNK]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("[MASK]", "<mask>"),
}
_NEEDED_ROLES = {
    "decoder": (),
    "encoder-decoder": ("pad_token", "eos_token"),
    "encoder": ("pad_token", "cls_token", "sep_token", "mask_token"),
}
BYTES_FOR = {"decoder": "gpt", "encoder-decoder": "t5", "encoder": "bert"}
"""These names stand for the architectures in an exported byte tokenizer's settings."""
VARIED_TEXT = "Naïve  ﬁsh, 日本語 12\n"
"""Its ids show how a tokenizer treats case, accents, spaces, Chinese and digits."""
_SENTINELS = tuple(f"<extra_id_{n}>" for n in range(100))


class Tokenizer(abc.ABC):
    """Turns text into ids and back. It adds no special token to a text."""

    size: int
    """One more than the largest id."""
    identity: str
    """Equal for tokenizers that have one vocabulary."""
    document_end: int | None = None
    """Follows each document of a corpus. Without one, documents end in a line feed."""
    is_current = True
    """It is False for a run that the first release began, which has to keep its token ids.

    That release added an end token even after one, and encoded each piece of a long text alone.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._roles: dict[str, str] = {}
        self._architecture = "decoder"
        self._class = GENERIC
        self.settings: dict[str, Any] = {}
        """What its tokenizer_config.json said, for `save` to write again."""
        self.remarks: list[str] = []
        """What a run should say about it."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def encode_many(self, texts: list[str]) -> list[np.ndarray]: ...

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def id_of(self, token: str) -> int | None:
        """Of a special token."""

    @property
    @abc.abstractmethod
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are found in a text before it is split, with their ids."""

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
    def unknown(self) -> int | None:
        """The id that stands for text which the vocabulary lacks."""
        return None

    @property
    def special_ids(self) -> set[int]:
        return set(self.added_tokens.values())

    @property
    def sentinels(self) -> list[int]:
        """T5's stand-ins for spans, in the order of their use."""
        return [found for found in map(self.id_of, _SENTINELS) if found is not None]

    def encode_after(self, contexts: list[str], texts: list[str]) -> list[np.ndarray]:
        """Returns the ids that each text has when it follows its context.

        A tokenizer may put a space before a text, and only a long text's first piece is to get it.
        """
        if not self.is_current or not any(contexts):
            return self.encode_many(texts)
        joined = self.encode_many([a + b for a, b in zip(contexts, texts, strict=True)])
        found = []
        for text, start, both in zip(texts, self.encode_many(contexts), joined, strict=True):
            is_cut_between_tokens = np.array_equal(both[: len(start)], start)
            found += [both[len(start) :]] if is_cut_between_tokens else self.encode_many([text])
        return found

    def encodes_as(self, other: "Tokenizer") -> bool:
        """Says whether the two have the same added tokens, and the same ids for a varied text."""
        text = VARIED_TEXT + " x".join(self.added_tokens)
        return self.added_tokens == other.added_tokens and self.encode(text) == other.encode(text)

    def encoding(self, size: int) -> str | None:
        """Returns a digest of the ids below `size` and of how text is split, if those can vary.

        Unlike `identity`, it covers added tokens and settings, but none that `fit` adds later.
        """
        return None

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

    def fit(self, architecture: str) -> Self:
        """Adds, after the vocabulary, the special tokens that a model family needs and we lack."""
        lacking = {
            role: self._usual_token(role) or KNOWN_NAMES[role][0]
            for role in _NEEDED_ROLES[architecture]
            if role not in self._roles
        }
        sentinels = _SENTINELS if architecture == "encoder-decoder" and not self.sentinels else ()
        self._add([*lacking.values(), *sentinels])
        self._roles |= lacking
        self._architecture = architecture
        return self

    def save(self, folder: Path) -> None:
        """Writes the files that transformers' AutoTokenizer reads."""
        backend, config = self._as_hugging_face(), self.config_for_transformers()
        if self._architecture != "decoder":
            backend.post_processor = self._template()
        elif backend.num_special_tokens_to_add(False):
            backend.post_processor = None
        if "added_tokens_decoder" in config:
            added = backend.get_added_tokens_decoder().items()
            config["added_tokens_decoder"] = {str(n): token.__getstate__() for n, token in added}
        backend.save(str(folder / WHOLE_FILE))
        json_text.write_object(folder / CONFIG_FILE, config)

    def config_for_transformers(self) -> dict[str, Any]:
        """Returns the settings that it came with, changed only to frame a text as training does."""
        kind = self._class if self._class.architecture == self._architecture else GENERIC
        config = {"tokenizer_class": kind.name, "clean_up_tokenization_spaces": False}
        config |= self.settings | self._roles
        if self.identity == BYTES:
            config["jaxmp_bytes_for"] = BYTES_FOR[self._architecture]
        if self._architecture == "decoder":
            config |= {name: False for name in ("add_bos_token", "add_eos_token") if name in config}
        types = ["token_type_ids"] if self._architecture == "encoder" else []
        given = self.settings.get("model_input_names")
        if not given or ("token_type_ids" in given) != bool(types):
            config["model_input_names"] = ["input_ids", *types, "attention_mask"]
        return config

    def _usual_token(self, role: str) -> str | None:
        """Returns the added token that has one of the usual names for a role."""
        added = self.added_tokens
        return next((token for token in KNOWN_NAMES[role] if token in added), None)

    def _template(self) -> Any:
        """Frames a text as the family's batches do."""
        roles = (
            ("eos_token",)
            if self._architecture == "encoder-decoder"
            else ("cls_token", "sep_token")
        )
        *start, end = names = [self._roles[role] for role in roles]
        second = ":1" if self._architecture == "encoder" else ""
        return extras.require("tokenizers.processors").TemplateProcessing(
            [*start, "$A", end],
            [*start, "$A", end, f"$B{second}", end + second],
            [(name, self.id_of(name)) for name in names],
        )


class ByteTokenizer(Tokenizer):
    """Each UTF-8 byte is a token. Special tokens count from 256, and only prompts can name them."""

    identity = BYTES
    is_current = False  # A run on bytes does not record which release began it.

    def __init__(self) -> None:
        super().__init__(BYTES)
        self._added: dict[str, int] = {}
        self.size = BYTE_VOCABULARY

    def fit(self, architecture: str) -> Self:
        """Runs record no ids, so those of the special tokens depend on the family alone."""
        self._added, self._roles, self.size = {}, {}, BYTE_VOCABULARY
        return super().fit(architecture)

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

    @property
    def added_tokens(self) -> dict[str, int]:
        return self._added

    def _add(self, tokens: list[str]) -> None:
        self._added |= {token: number for number, token in enumerate(tokens, self.size)}
        self.size += len(tokens)

    def _as_hugging_face(self) -> Any:
        library = extras.require("tokenizers")
        # With no letter in the vocabulary, every one falls back on its bytes.
        vocabulary = {f"<0x{x:02X}>": x for x in range(BYTE_VOCABULARY)}
        backend = library.Tokenizer(library.models.BPE(vocabulary, [], byte_fallback=True))
        backend.decoder = library.decoders.Sequence(
            [library.decoders.ByteFallback(), library.decoders.Fuse()]
        )
        backend.add_special_tokens(list(self._added))
        return backend


class NoTokenizerError(FileNotFoundError):
    """The source has none, as opposed to a damaged one."""
