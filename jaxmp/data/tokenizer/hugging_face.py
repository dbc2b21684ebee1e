"""Wraps a tokenizer of Hugging Face's `tokenizers` library."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxmp.data.tokenizer.base import PROBE_TEXT, ROLE_TOKENS, Offsets, Tokenizer
from jaxmp.data.tokenizer.classes import TokenizerClass
from jaxmp.utils import extras

_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
"""These lose their spaces, in this order, under `clean_up_tokenization_spaces`."""


class HuggingFaceTokenizer(Tokenizer):
    """Runs `backend`, which must already hold every token that `settings` names."""

    def __init__(
        self, name: str, backend: Any, settings: dict[str, Any], cls: TokenizerClass
    ) -> None:
        super().__init__(name)
        self._backend, self.settings, self._class = backend, settings, cls
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        vocabulary = sorted(backend.get_vocab(with_added_tokens=False).items())
        self.identity = hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()
        self._read_vocabulary()
        self._roles = {role: settings[role] for role in ROLE_TOKENS if settings.get(role)}
        guessed = tuple(ROLE_TOKENS)  # A bare tokenizer.json has only its tokens' names to go by.
        if self._roles:  # With any role given, we guess only the end token, which training needs.
            guessed = () if "eos_token" in self._roles else ("eos_token", "sep_token")
        for role in guessed:
            if role not in self._roles and (token := self._usual_token(role)):
                self._roles[role] = token
        self.document_end = self.end

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0].tolist()

    def encode_many(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._encodings(self._backend.encode_batch_fast, texts)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_with_offsets(self, texts: list[str]) -> Iterator[tuple[np.ndarray, Offsets]]:
        for encoding in self._encodings(self._backend.encode_batch, texts):
            yield np.array(encoding.ids, np.int32), encoding.offsets

    def _encodings(self, encode: Callable[..., list[Any]], texts: list[str]) -> list[Any]:
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(
                f"The tokenizer {self.name} cannot encode the text: {error}. Use another."
            ) from None

    def decode(self, ids: Sequence[int]) -> str:
        text = self._backend.decode(list(ids), skip_special_tokens=False)
        is_bpe = type(self._backend.model).__name__ == "BPE"
        is_exempt = is_bpe and not self.settings.get(_CLEANS_BPE)
        if self.settings.get("clean_up_tokenization_spaces") and not is_exempt:
            for spaced in _JOINED:
                text = text.replace(spaced, spaced.strip())
        return text

    def encoding_digest(self, size: int) -> str:
        tokens = sorted(pair for pair in self._backend.get_vocab().items() if pair[1] < size)
        return hashlib.sha256(json.dumps([tokens, self.encode(PROBE_TEXT)]).encode()).hexdigest()

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    @functools.cached_property
    def unknown(self) -> int | None:
        # The unk_token role would mislead: GPT-2 gives it to its end token, yet knows every byte.
        model = self._backend.model
        if hasattr(model, "unk_token"):
            return self.id_of(model.unk_token) if model.unk_token else None
        return json.loads(model.__getstate__())["unk_id"]

    @property
    def special_ids(self) -> set[int]:
        flagged = {n for n, x in self._backend.get_added_tokens_decoder().items() if x.special}
        return flagged | {self.required_role(role) for role in self._roles}

    def _add(self, tokens: list[str]) -> None:
        self._backend.add_special_tokens([x for x in tokens if x not in self.added_tokens])
        self._read_vocabulary()

    def _read_vocabulary(self) -> None:
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: number for number, token in added.items()}
        self.size = max(self._backend.get_vocab().values()) + 1

    def _as_hugging_face(self) -> Any:
        return extras.require("tokenizers").Tokenizer.from_str(self._backend.to_str())
