"""Gathers a tokenizer's settings and added tokens from the files in which transformers has them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxmp.data.text import read_text
from jaxmp.data.tokenizer.classes import T5, TokenizerClass, steps
from jaxmp.utils import extras, hub

TOKENIZER_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
CHATS = "jaxmp_chats"
"""This setting says that jaxmp trained the model on conversations."""
ROLES = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
"""In this order, transformers gives ids to the roles' tokens that the vocabulary lacks."""

_EXTRA, _ADDITIONAL = _LISTS = ("extra_special_tokens", "additional_special_tokens")
"""These are the new and the old name of the setting for special tokens that have no role."""
_MODEL_SPECIFIC = "model_specific_special_tokens"
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
LONGEST_TEMPLATE = 2**24
_SOURCE_ONLY = {
    *("auto_map", "tokenizer_class", "name_or_path", "is_local", "local_files_only"),
    *("tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file"),
    *("jaxmp_bytes_for", "jaxmp_document_end", "jaxmp_document_start", CHATS),
}
"""These settings describe the files that were read, and would be wrong beside others."""


class TokenizerSettings:
    """Completes tokenizer_config.json from the older files beside it and the class's defaults."""

    def __init__(
        self, repository: hub.Repository, config: dict[str, Any], cls: TokenizerClass, stored: Any
    ) -> None:
        """`stored` is the `tokenizers.Tokenizer` in the folder's tokenizer.json or vocabulary."""
        self.values = {name: _with_tokens(name, x) for name, x in config.items()}
        # Any extra_special_tokens, even an empty one, hides the older name of that setting.
        extra = self.values.get(_EXTRA, self.values.get(_ADDITIONAL))
        self._without_role = extra if isinstance(extra, list) else None
        older: dict[str, Any] = {}
        if "added_tokens_decoder" in config:  # transformers then reads no other file for them.
            listed = config["added_tokens_decoder"].items()
            if not all(number.isdecimal() for number, _ in listed):
                raise TypeError("the keys of added_tokens_decoder must be ids")
            self._added = {int(number): _token(fields) for number, fields in listed}
        else:
            older = self._take_special_tokens_map(repository)
            listed = self._read_added_tokens(repository, config | older)
            self._added = listed | stored.get_added_tokens_decoder()
        if self._without_role is None:
            self._without_role = list(older.get(_ADDITIONAL) or [])
            if cls is T5 and not any("<extra_id_" in str(x) for x in self._without_role):
                count = self.values.get("extra_ids", 100)
                self._without_role += [f"<extra_id_{number}>" for number in range(count)]
            if self._without_role:
                self.values[_ADDITIONAL] = self._without_role
        self.values = {**_implied_by(stored), **cls.defaults, **self.values}
        self.values |= read_chat_templates(repository)

    def add_tokens_to(self, backend: Any) -> None:
        """Adds the folder's tokens in the order of their ids, then the other special tokens."""
        tokens = [token for _, token in sorted(self._added.items())]
        known = {str(x) for x in (*tokens, *backend.get_added_tokens_decoder().values())}
        named = [token for _, token in named_tokens(self.values)]
        special = named + (self._without_role or [])
        tokens += [_token(x) for x in special if str(x) not in known]
        for token in tokens:
            if not token.special and str(token) in map(str, named):
                token.special = True
        backend.add_tokens(tokens)

    def to_keep(self) -> dict[str, Any]:
        """Returns the settings as JSON. Tokens are plain text: tokenizer.json holds their flags."""
        kept = {name: x for name, x in self.values.items() if name not in _SOURCE_ONLY}
        return json.loads(json.dumps(kept, default=str))

    def _take_special_tokens_map(self, repository: hub.Repository) -> dict[str, Any]:
        """Returns special_tokens_map.json, whose roles replace those of tokenizer_config.json."""
        stored = repository.settings("special_tokens_map.json") or {}
        older = {name: _with_tokens(name, x, special=True) for name, x in stored.items()}
        if isinstance(older.get(_EXTRA), list):
            older[_EXTRA] = self._without_role = [*(self._without_role or ()), *older[_EXTRA]]
        self.values |= {name: x for name, x in older.items() if name != _ADDITIONAL}
        return older

    def _read_added_tokens(
        self, repository: hub.Repository, settings: Mapping[str, Any]
    ) -> dict[int, Any]:
        # As in transformers, a role that tokenizer_config.json spells as an object matches no text.
        special = {str(x) for x in (*map(settings.get, ROLES), *(self._without_role or ())) if x}
        return {
            number: _token(text, special=text in special, normalized=text not in special)
            for text, number in (repository.settings("added_tokens.json") or {}).items()
        }


def named_tokens(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the special tokens that have names, such as "eos_token", each after its name."""
    names = [*ROLES, *(x for x in settings if x.endswith("_token") and x not in ROLES)]
    pairs = [(name, settings.get(name)) for name in names]
    for by_name in map(settings.get, (_MODEL_SPECIFIC, _EXTRA)):
        pairs += by_name.items() if isinstance(by_name, dict) else ()
    return ((name, x) for name, x in pairs if x and not isinstance(x, bool | int))


def check_followed(settings: Mapping[str, Any], backend: Any, where: str) -> None:
    """Refuses a setting that `backend` does not follow, though another reader may."""
    lowers = backend.normalizer is not None and backend.normalizer.normalize_str("A").islower()
    actual = {"do_lower_case": lowers, "word_tokenizer_type": "basic", "fix_mistral_regex": False}
    actual |= {"subword_tokenizer_type": "wordpiece", "fast_tokenizer_files": None}
    for step in steps(backend.pre_tokenizer, "ByteLevel"):
        actual["add_prefix_space"] = step["add_prefix_space"]
    for step in steps(backend.normalizer, "BertNormalizer"):
        actual["tokenize_chinese_chars"] = step["handle_chinese_chars"]
        strips = step["strip_accents"]
        actual["strip_accents"] = step["lowercase"] if strips is None else strips
    for name, value in actual.items():
        if settings.get(name) not in (None, value):
            raise ValueError(
                f"{where} sets {name} to {json.dumps(settings[name])} in tokenizer_config.json, "
                "which jaxmp cannot apply to this tokenizer. Remove that setting, if the "
                "tokenizer is right without it, or use another --tokenizer."
            )


def _token(given: Any, **overrides: bool) -> Any:
    """Returns a `tokenizers.AddedToken`. One that is given as plain text is special."""
    cls = extras.require("tokenizers").AddedToken
    if isinstance(given, cls):
        return given
    fields = {"content": given, "special": True} if isinstance(given, str) else given
    return cls(**{name: fields[name] for name in _TOKEN_FIELDS if name in fields} | overrides)


def _with_tokens(name: str, value: Any, **overrides: bool) -> Any:
    """Returns a setting's value, with the tokens that it spells as objects made `AddedToken`s."""

    def convert(x: Any) -> Any:
        return _token(x, **overrides) if isinstance(x, dict) else x

    if name in _LISTS and isinstance(value, list):
        return list(map(convert, value))
    if name in (*_LISTS, _MODEL_SPECIFIC) and isinstance(value, dict):
        return {key: convert(x) for key, x in value.items()}
    if name in ROLES and not isinstance(value, str | dict | None):
        raise TypeError(f"{name} must be a token's text")
    return convert(value) if name.endswith("_token") else value


def _implied_by(stored: Any) -> dict[str, Any]:
    """Returns the settings that follow from a tokenizer.json's own padding and truncation."""
    implied: dict[str, Any] = {}
    if padding := stored.padding:
        implied |= {"pad_token": padding["pad_token"], "padding_side": padding["direction"]}
    if truncation := stored.truncation:
        implied["truncation_side"] = truncation["direction"]
    return implied


def read_chat_templates(repository: hub.Repository) -> dict[str, Any]:
    """Returns the template files as a "chat_template" setting, which all transformers read."""
    if (default := repository.find("chat_template.jinja")) is None:
        return {}
    others = repository.find_all("additional_chat_templates", beside=default)
    files = {"default": default} | {file.stem: file for file in others if file.suffix == ".jinja"}
    named = [{"name": n, "template": read_text(x, LONGEST_TEMPLATE)} for n, x in files.items()]
    return {"chat_template": named if others else named[0]["template"]}
