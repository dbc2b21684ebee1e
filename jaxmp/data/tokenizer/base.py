"""Defines the tokenizer interface, what each architecture needs of it, and the byte tokenizer."""

import abc
import copy
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmp.data.tokenizer import named_templates
from jaxmp.data.tokenizer.chat import ChatTemplate, templates_by_name
from jaxmp.data.tokenizer.classes import GENERIC
from jaxmp.data.tokenizer.settings import CHATS, CONFIG_FILE, TOKENIZER_FILE, named_tokens
from jaxmp.utils import extras, json_text

BYTES, BYTE_VOCABULARY = "bytes", 256

ROLE_TOKENS = {
    "pad_token": ("<pad>", "[PAD]"),
    "eos_token": ("</s>", "<|endoftext|>"),
    "bos_token": ("<|endoftext|>",),
    "unk_token": ("<unk>", "[UNK]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("[MASK]", "<mask>"),
}
"""These are the usual tokens for each of transformers' roles. `fit` adds the first if need be."""
PROBE_TEXT = "Naïve  ﬁsh, 日本語 12\n"
"""Its ids show how a tokenizer treats case, accents, spaces, Chinese and digits."""
_SENTINELS = tuple(f"<extra_id_{n}>" for n in range(100))

type Offsets = Sequence[tuple[int, int]]
"""For each token, this has the index of its first character and the index after its last."""


class Needs(NamedTuple):
    """Says what an architecture needs of a tokenizer.

    `roles` must have tokens. Of the roles in `frame`, the last follows a text and any other
    precedes it. An exported byte tokenizer stores `bytes_for` as its "jaxmp_bytes_for".
    """

    bytes_for: str
    roles: tuple[str, ...] = ()
    frame: tuple[str, ...] = ()
    sentinels: bool = False
    token_types: bool = False


NEEDS = {
    "decoder": Needs(bytes_for="gpt"),
    "encoder-decoder": Needs(
        bytes_for="t5", roles=("pad_token", "eos_token"), frame=("eos_token",), sentinels=True
    ),
    "encoder": Needs(
        bytes_for="bert",
        roles=("pad_token", "cls_token", "sep_token", "mask_token"),
        frame=("cls_token", "sep_token"),
        token_types=True,
    ),
}


class Tokenizer(abc.ABC):
    """Turns text into ids and back. It adds no special token to a text.

    Attributes:
        size: This is one more than the largest id.
        identity: Tokenizers that share a vocabulary have the same identity.
        added_tokens: These are matched in a text before it is split. Each maps to its id.
        document_start: This id, if any, precedes a decoder's text. It is the BOS that transformers
            adds, but a run that began without one keeps None.
        document_end: This id follows each document of a corpus. If None, a line feed does.
        legacy_encoding: A run that the first release began must keep its token ids. That release
            added an end token even after one, and encoded each piece of a long text alone.
        settings: They come from tokenizer_config.json, and `save` writes them again.
        chats: This says whether jaxmp trained the model on conversations, or is None if unknown.
        remarks: A run prints these sentences at its start.
    """

    size: int
    identity: str
    added_tokens: dict[str, int]
    document_start: int | None = None
    document_end: int | None = None
    legacy_encoding = False
    chats: bool | None = None
    _is_template_removed = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.settings: dict[str, Any] = {}
        self.remarks: list[str] = []
        self._roles: dict[str, str] = {}
        self._architecture, self._class = "decoder", GENERIC
        self._chat_template: ChatTemplate | None = None

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def encode_many(self, texts: list[str]) -> list[np.ndarray]: ...

    @abc.abstractmethod
    def encode_with_offsets(self, texts: list[str]) -> Iterator[tuple[np.ndarray, Offsets]]: ...

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def id_of(self, token: str) -> int | None: ...

    @abc.abstractmethod
    def _add(self, tokens: list[str]) -> None: ...

    @abc.abstractmethod
    def _as_hugging_face(self) -> Any:
        """Returns a new `tokenizers.Tokenizer` that gives the same ids."""

    @property
    def end(self) -> int | None:
        """Returns the id that ends an output."""
        return self.role("eos_token" if "eos_token" in self._roles else "sep_token")

    @property
    def unknown(self) -> int | None:
        """Returns the id that stands for text which the vocabulary lacks."""
        return None

    @property
    def special_ids(self) -> set[int]:
        return set(self.added_tokens.values())

    @property
    def sentinels(self) -> list[int]:
        """Returns the ids that stand for corrupted spans, in the order of their use."""
        return [found for found in map(self.id_of, _SENTINELS) if found is not None]

    @property
    def chat_template(self) -> ChatTemplate | None:
        if self._chat_template is None and (setting := self.settings.get("chat_template")):
            self._chat_template = ChatTemplate(setting, self.name, self)
        return self._chat_template

    def with_chat_template(self, name: str | os.PathLike[str]) -> Self:
        """Returns a copy with another chat template, which `save` writes as its own.

        `name` is a .jinja file, a model or a run that has a template, "chatml", or the name of one
        of this tokenizer's several templates. With "none", the copy has no template.
        """
        name, own = os.fspath(name), self.settings.get("chat_template")
        by_name = templates_by_name(own, self.name) if isinstance(own, list | dict) else {}
        return self.with_template_setting(
            by_name.get(name) or named_templates.read_template(name), name
        )

    def with_template_setting(self, setting: Any, name: str) -> Self:
        """Returns a copy whose "chat_template" is `setting`, which messages are to call `name`."""
        changed = copy.copy(self)
        changed.settings = self.settings | {"chat_template": setting}
        changed.remarks, changed._roles = list(self.remarks), dict(self._roles)
        changed._chat_template = ChatTemplate(setting, name, changed) if setting else None
        changed._is_template_removed = not setting
        if not setting:
            del changed.settings["chat_template"]
        return changed

    def no_chat_template(self) -> ValueError:
        """Returns the error to raise when conversations meet a tokenizer without a template."""
        if self._is_template_removed:
            return ValueError(
                "Conversations need a chat template, and --chat-template none is for pairs. Leave "
                f"it out, or give {named_templates.CHOICES}."
            )
        return ValueError(
            f"Conversations need a chat template, and the tokenizer {self.name} has none. Name one "
            f"with --chat-template: {named_templates.CHOICES}. From Python, use the tokenizer's "
            "with_chat_template."
        )

    def named_tokens(self) -> dict[str, str]:
        """Returns the special tokens that a chat template knows by name, such as "eos_token"."""
        return dict(named_tokens(self.settings | self._roles))

    def encode_after(self, contexts: list[str], texts: list[str]) -> list[np.ndarray]:
        """Returns the ids that each text has when it follows its context.

        A tokenizer may put a space before a text, and only a long text's first piece is to get it.
        """
        if self.legacy_encoding or not any(contexts):
            return self.encode_many(texts)
        joined = self.encode_many([a + b for a, b in zip(contexts, texts, strict=True)])
        found = []
        for text, start, both in zip(texts, self.encode_many(contexts), joined, strict=True):
            is_cut_between_tokens = np.array_equal(both[: len(start)], start)
            found += [both[len(start) :]] if is_cut_between_tokens else self.encode_many([text])
        return found

    def encodes_as(self, other: "Tokenizer") -> bool:
        """Returns whether both have the same added tokens, and the same ids for a probe text."""
        text = PROBE_TEXT + " x".join(self.added_tokens)
        return self.added_tokens == other.added_tokens and self.encode(text) == other.encode(text)

    def encoding_digest(self, size: int) -> str | None:
        """Returns a digest of the ids below `size` and of how text is split, if those can vary.

        Unlike `identity`, it covers added tokens and settings, but none that `fit` adds later.
        """
        return None

    def described(self) -> dict[str, str]:
        """Returns what runs and prepared data record of their tokenizer."""
        return {"name": self.name, "identity": self.identity}

    def role(self, name: str) -> int | None:
        """Returns the id of the "mask_token", "pad_token" or the like."""
        return self.id_of(self._roles[name]) if name in self._roles else None

    def required_role(self, role: str) -> int:
        if (found := self.role(role)) is None:
            raise ValueError(f"The tokenizer {self.name} has no {role}. Call `fit` first.")
        return found

    def fit(self, architecture: str) -> Self:
        """Adds, after the vocabulary, the special tokens that `architecture` needs and we lack."""
        needs = NEEDS[architecture]
        lacking = {
            role: self._usual_token(role) or ROLE_TOKENS[role][0]
            for role in needs.roles
            if role not in self._roles
        }
        sentinels = _SENTINELS if needs.sentinels and not self.sentinels else ()
        self._add([*lacking.values(), *sentinels])
        self._roles |= lacking
        self._architecture = architecture
        if needs.frame:
            self.document_start = None
        return self

    def save(self, folder: Path) -> None:
        """Writes the files that transformers' AutoTokenizer reads."""
        backend, config = self._as_hugging_face(), self.config_for_transformers()
        if (needs := NEEDS[self._architecture]).frame:
            backend.post_processor = self._template(needs)
        elif self.document_start is not None:
            start = backend.id_to_token(self.document_start)
            backend.post_processor = extras.require("tokenizers.processors").TemplateProcessing(
                [start, "$A"], [start, "$A", f"{start}:1", "$B:1"], [(start, self.document_start)]
            )
        elif backend.num_special_tokens_to_add(False):
            backend.post_processor = None
        if "added_tokens_decoder" in config:
            added = backend.get_added_tokens_decoder().items()
            config["added_tokens_decoder"] = {str(n): token.__getstate__() for n, token in added}
        backend.save(str(folder / TOKENIZER_FILE))
        json_text.write_object(folder / CONFIG_FILE, config)

    def config_for_transformers(self) -> dict[str, Any]:
        """Returns the settings that it came with, changed only to frame a text as training does."""
        needs = NEEDS[self._architecture]
        cls = self._class if self._class.architecture == self._architecture else GENERIC
        config = {"tokenizer_class": cls.name, "clean_up_tokenization_spaces": False}
        config |= self.settings | self._roles
        if self.identity == BYTES:
            config["jaxmp_bytes_for"] = needs.bytes_for
        if self.chats is not None and self.chat_template:
            config[CHATS] = self.chats
        if not needs.frame:
            adds = {"add_bos_token": self.document_start is not None, "add_eos_token": False}
            config |= {name: x for name, x in adds.items() if name in config}
        given = self.settings.get("model_input_names")
        if not given or ("token_type_ids" in given) != needs.token_types:
            types = ["token_type_ids"] if needs.token_types else []
            config["model_input_names"] = ["input_ids", *types, "attention_mask"]
        return config

    def _usual_token(self, role: str) -> str | None:
        """Returns the added token that has one of the usual names for a role."""
        return next((token for token in ROLE_TOKENS[role] if token in self.added_tokens), None)

    def _template(self, needs: Needs) -> Any:
        """Returns a post-processor that frames one text, or two, as training does."""
        *start, end = names = [self._roles[role] for role in needs.frame]
        second = ":1" if needs.token_types else ""
        return extras.require("tokenizers.processors").TemplateProcessing(
            [*start, "$A", end],
            [*start, "$A", end, f"$B{second}", end + second],
            [(name, self.id_of(name)) for name in names],
        )


class ByteTokenizer(Tokenizer):
    """Each UTF-8 byte is a token. Special tokens count from 256, and only prompts can name them."""

    identity = BYTES
    legacy_encoding = True  # A run on bytes does not record which release began it.

    def __init__(self) -> None:
        super().__init__(BYTES)
        self.added_tokens = {}
        self.size = BYTE_VOCABULARY

    def fit(self, architecture: str) -> Self:
        """Replaces the special tokens. Runs store none, so the architecture alone decides them."""
        self.added_tokens, self._roles, self.size = {}, {}, BYTE_VOCABULARY
        return super().fit(architecture)

    def encode(self, text: str) -> list[int]:
        pieces = re.split(r"(<[/\w]+>|\[\w+\])", text)
        added = self.added_tokens
        return [x for p in pieces for x in ([added[p]] if p in added else p.encode())]

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_with_offsets(self, texts: list[str]) -> Iterator[tuple[np.ndarray, Offsets]]:
        for ids in self.encode_many(texts):
            ends = np.cumsum(ids & 0xC0 != 0x80)  # Only a character's later bytes begin with 10.
            yield ids, np.stack([ends - 1, ends], 1).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [bytes([x]) for x in range(BYTE_VOCABULARY)]
        pieces += map(str.encode, self.added_tokens)
        return b"".join(pieces[x] for x in ids).decode(errors="replace")

    def id_of(self, token: str) -> int | None:
        return self.added_tokens.get(token)

    def _add(self, tokens: list[str]) -> None:
        self.added_tokens |= {token: number for number, token in enumerate(tokens, self.size)}
        self.size += len(tokens)

    def _as_hugging_face(self) -> Any:
        library = extras.require("tokenizers")
        # The vocabulary has no characters, so each one falls back on its bytes.
        vocabulary = {f"<0x{x:02X}>": x for x in range(BYTE_VOCABULARY)}
        backend = library.Tokenizer(library.models.BPE(vocabulary, [], byte_fallback=True))
        backend.decoder = library.decoders.Sequence(
            [library.decoders.ByteFallback(), library.decoders.Fuse()]
        )
        backend.add_special_tokens(list(self.added_tokens))
        return backend


class NoTokenizerError(FileNotFoundError):
    """The source has no tokenizer, as opposed to a damaged one."""
