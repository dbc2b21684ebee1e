"""Chooses a run's tokenizer, and fits the model's vocabulary to it."""

import contextlib
import dataclasses
import warnings

from jaxmp.checkpoint import run_record, tokenizer_copy
from jaxmp.checkpoint.pretrained import load_tokenizer
from jaxmp.config.schema import TrainConfig
from jaxmp.data import indexed, indexed_files
from jaxmp.data.corpus import chunks_to_check
from jaxmp.data.sources import Sources
from jaxmp.data.tokenizer import BYTES, ByteTokenizer, NoTokenizerError, Tokenizer
from jaxmp.data.tokenizer.base import BYTE_VOCABULARY, NEEDS
from jaxmp.models.config import ModelConfig
from jaxmp.models.families import FAMILIES


def choose_tokenizer(config: TrainConfig, sources: Sources) -> Tokenizer | None:
    """Returns the run's tokenizer, with the special tokens that its architecture needs.

    A run that resumes uses its stored copy, unless it is given another vocabulary. The result is
    None for token ids that another program wrote, on which a decoder can train all the same.
    """
    record, copy = run_record.resumed(config.out, config.branch_from), None
    # Without a sound copy, the run's folder will check the given tokenizer by its token ids.
    with contextlib.suppress(ValueError, OSError):
        copy = record and record.tokenizer()
    if not record or not copy or (copy.identity == BYTES and not copy.chat_template):
        given = _given_tokenizer(config, sources)
        if given is None or config.chat_template is None:
            return given
        return _with_template(given, config.chat_template)
    assert record.tokens_by is not None
    given = None
    # With --init-from alone, the given tokenizer would be this same copy, read a second time.
    if config.tokenizer is not None or config.init_from is None:
        try:
            given = _given_tokenizer(config, sources)
        except (ValueError, OSError) as error:
            copy.name = record.tokens_by["name"]
            copy.remarks.append(f"The run goes on with its own copy of the tokenizer. {error}")
        else:
            if given is None or given.identity != copy.identity:
                return given  # The run's folder will refuse it.
            copy.name = given.name
            if not copy.encodes_as(given):
                copy.remarks.append(
                    f"The run goes on with its own copy of the tokenizer, whose added tokens or "
                    f"settings differ from those of {given.name}"
                )
    if config.chat_template is not None and not _has_template(copy, config.chat_template):
        copy.remarks.append(
            "The run goes on with its own copy of the chat template, which differs from "
            f"--chat-template {config.chat_template}. Use another --out to train with that"
        )
    tokenizer_copy.restore_endings(copy, record.folder / run_record.TOKENIZER, given)
    return copy.fit(config.model.architecture)


def _with_template(tokenizer: Tokenizer, name: str) -> Tokenizer:
    """Returns the tokenizer with the named template, and a remark if no token ends its turns."""
    tokenizer = tokenizer.with_chat_template(name)
    if (template := tokenizer.chat_template) is None:
        return tokenizer
    if template.end_text:
        tokenizer.remarks.append(
            f"The assistant's turns end with {template.end_text!r}, which is no special token of "
            f"{tokenizer.name}. The model learns it as text, at which `jaxmp generate` stops. Give "
            "transformers that text as stop_strings"
        )
    elif not template.end_tokens:
        tokenizer.remarks.append(
            f"The chat template of {name} writes nothing after an answer, so the model cannot "
            "learn to stop. Have it write {{ eos_token }} there"
        )
    return tokenizer


def _has_template(tokenizer: Tokenizer, name: str) -> bool:
    """Returns whether the tokenizer's template is the named one, or that one is out of reach."""
    try:
        return tokenizer.with_chat_template(name).settings == tokenizer.settings
    except (ValueError, OSError):
        return True


def _given_tokenizer(config: TrainConfig, sources: Sources) -> Tokenizer | None:
    """Returns the tokenizer of --tokenizer, of --init-from or of prepared data, or else bytes."""
    architecture = config.model.architecture
    if config.tokenizer is not None:
        return load_tokenizer(config.tokenizer).fit(architecture)
    try:
        if pretrained := _pretrained_tokenizer(config):
            return pretrained.fit(architecture)
    except NoTokenizerError:
        if sources.texts:
            raise
    for prefix in sources.prefixes:
        if writer := indexed_files.read_notes(prefix).get("tokenizer"):
            try:
                return load_tokenizer(writer["name"]).fit(architecture)
            except FileNotFoundError as error:
                raise FileNotFoundError(
                    f"{prefix} was prepared with the tokenizer {writer['name']}, which is out of "
                    f"reach. Give its new location with --tokenizer. ({error})"
                ) from None
    chunks = chunks_to_check(indexed.open_datasets(sources.prefixes), BYTE_VOCABULARY)
    if config.init_from is None and all(ids.max() < BYTE_VOCABULARY for *_, ids in chunks):
        return ByteTokenizer().fit(architecture)
    if NEEDS[architecture].roles and sources.prefixes:
        raise ValueError(
            f"An {architecture} needs the special tokens of the tokenizer that wrote "
            f"{sources.prefixes[0]}. Name it with --tokenizer."
        )
    return None


def _pretrained_tokenizer(config: TrainConfig) -> Tokenizer | None:
    """Returns the tokenizer of --init-from. A run that resumes has a copy, and reads that."""
    if config.init_from is None:
        return None
    stored = run_record.resumed(config.out, config.branch_from)
    return load_tokenizer(stored.folder if stored else config.init_from)


def tokenizer_of(source: str, name: str | None, base: str | None) -> Tokenizer:
    """Returns the source's tokenizer or the named one. A run is prompted as it was trained."""
    if name is None:
        return load_tokenizer(source, base=base)
    tokenizer = load_tokenizer(name)
    if record := run_record.find(source):
        own: Tokenizer = ByteTokenizer()  # A run on another program's ids has added no BOS.
        own.chats = False
        with contextlib.suppress(ValueError, OSError):
            own = record.tokenizer()
        tokenizer.document_start, tokenizer.chats = own.document_start, own.chats
        if own.chats and own.chat_template:
            return tokenizer.with_template_setting(own.settings["chat_template"], source)
    return tokenizer


def chats_by_default(config: ModelConfig, tokenizer: Tokenizer) -> bool:
    if config.architecture != "decoder" or tokenizer.chat_template is None:
        return False
    return FAMILIES[config.family].chats if tokenizer.chats is None else tokenizer.chats


def fitted_model(config: TrainConfig, tokenizer: Tokenizer | None) -> ModelConfig:
    """Returns the model's config with room for the tokenizer's ids, and with its end tokens."""
    model = config.model
    if tokenizer is None:
        return model
    if not config.peft:  # A frozen embedding cannot grow.
        model = dataclasses.replace(model, vocab_size=max(model.vocab_size, tokenizer.size))
    ends, own = model.end_tokens, () if tokenizer.end is None else (tokenizer.end,)
    if ends and tokenizer.end not in ends:
        # The pretrained model's config names other end tokens than the one that training teaches.
        # Special ones stay, such as Llama 3's after a tool call. Any other would cut a text short.
        not_text = {*tokenizer.special_ids, *(() if own else tokenizer.encode("\0")[-1:])}
        ends = (*own, *(token for token in ends if token in not_text))
    return dataclasses.replace(model, end_tokens=ends)


def check_tokenizer(config: TrainConfig, tokenizer: Tokenizer | None) -> None:
    """Refuses more ids than the model has, and warns if its weights learned other ids."""
    if tokenizer is None:
        return
    if config.model.vocab_size < tokenizer.size:
        if config.peft and config.init_from:
            raise ValueError(
                f"The tokenizer {tokenizer.name} has {tokenizer.size} ids, but the embedding of "
                f"{config.init_from} has {config.model.vocab_size}, and under --peft it is frozen. "
                "Train without --peft, so that the embedding grows, or use a smaller --tokenizer."
            )
        raise ValueError(
            f"The tokenizer is {tokenizer.name}, so --model.vocab-size must be at least "
            f"{tokenizer.size}, not {config.model.vocab_size}."
        )
    # --tokenizer may have been given because the weights have none, or one that is refused.
    with contextlib.suppress(NoTokenizerError, ValueError):
        pretrained = _pretrained_tokenizer(config) if config.tokenizer else None
        if pretrained and pretrained.identity != tokenizer.identity:
            warnings.warn(
                f"The weights learned the ids of {pretrained.name}, and those of {tokenizer.name} "
                "mean other text. Leave --tokenizer out, unless they are to learn all ids anew.",
                stacklevel=2,
            )
