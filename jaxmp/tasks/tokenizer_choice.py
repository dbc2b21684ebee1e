"""Chooses a run's tokenizer, and fits the model's vocabulary to it."""

import contextlib
import dataclasses
import warnings
from pathlib import Path

from jaxmp.checkpoint import run_record, tokenizer_copy
from jaxmp.checkpoint.pretrained import load_tokenizer
from jaxmp.config.schema import TrainConfig
from jaxmp.data import indexed, indexed_files
from jaxmp.data.corpus import doubtful_pieces
from jaxmp.data.sources import Sources
from jaxmp.data.tokenizer.base import (
    BYTE_VOCABULARY,
    BYTES,
    ByteTokenizer,
    NoTokenizerError,
    Tokenizer,
)
from jaxmp.models.config import ModelConfig


def choose_tokenizer(config: TrainConfig, sources: Sources) -> Tokenizer | None:
    """Returns the run's tokenizer. A run that resumes takes its own copy of the same vocabulary.

    It returns None for another program's tokens, on which a GPT can train without knowing them.
    """
    if (stored := _tokenizer_of_run(config)) is None:
        return _given_tokenizer(config, sources)
    copy, folder = stored
    try:
        given = _given_tokenizer(config, sources)
    except (ValueError, OSError) as error:
        copy.remarks.append(f"The run goes on with its own copy of the tokenizer. {error}")
        given = None
    else:
        if given is None or given.identity != copy.identity:
            return given  # The run's folder refuses it.
        if not copy.encodes_as(given):
            copy.remarks.append(
                f"The run goes on with its own copy of the tokenizer, whose added tokens or "
                f"settings differ from those of {given.name}"
            )
        copy.name = given.name
    tokenizer_copy.restore_endings(copy, folder, given)
    return copy.fit(config.model.architecture)


def _tokenizer_of_run(config: TrainConfig) -> tuple[Tokenizer, Path] | None:
    """Returns the copy in a run that resumes, and its folder."""
    resumes = run_record.has_checkpoint(config.out)
    record = run_record.find(config.out) if config.out and resumes else None
    if record is None or record.tokens_by is None or record.tokens_by["identity"] == BYTES:
        return None
    try:
        copy = record.tokenizer()
    except (ValueError, OSError):  # The run's folder then checks the given one by the tokens.
        return None
    copy.name = record.tokens_by["name"]
    return copy, record.folder / run_record.TOKENIZER


def _given_tokenizer(config: TrainConfig, sources: Sources) -> Tokenizer | None:
    """Returns the tokenizer of --tokenizer, of --init-from or of prepared data, or else bytes."""
    family = config.model.family
    if config.tokenizer is not None:
        return load_tokenizer(config.tokenizer).fit(config.model.architecture)
    try:
        if own := _tokenizer_of_weights(config):
            return own.fit(config.model.architecture)
    except NoTokenizerError:
        if sources.texts:
            raise
    for prefix in sources.prefixes:
        if writer := indexed_files.read_notes(prefix).get("tokenizer"):
            try:
                return load_tokenizer(writer["name"]).fit(config.model.architecture)
            except FileNotFoundError as error:
                raise FileNotFoundError(
                    f"{prefix} was prepared with the tokenizer {writer['name']}, which is out of "
                    f"reach. Give its new place with --tokenizer. ({error})"
                ) from None
    pieces = doubtful_pieces(indexed.open_datasets(sources.prefixes), BYTE_VOCABULARY)
    if config.init_from is None and all(x.max() < BYTE_VOCABULARY for *_, x in pieces):
        return ByteTokenizer().fit(config.model.architecture)
    if family != "gpt" and sources.prefixes:
        raise ValueError(
            f"A {family.upper()} needs the special tokens of the tokenizer that wrote "
            f"{sources.prefixes[0]}. Name it with --tokenizer."
        )
    return None


def _tokenizer_of_weights(config: TrainConfig) -> Tokenizer | None:
    """A run that has a checkpoint no longer needs its first weights to be in reach."""
    if config.init_from is None:
        return None
    resumes = run_record.has_checkpoint(config.out)
    return load_tokenizer(config.out if config.out and resumes else config.init_from)


def fitted_model(config: TrainConfig, tokenizer: Tokenizer | None) -> ModelConfig:
    """Returns the default model with room for the tokenizer's ids, and with its end token."""
    model = config.model
    if tokenizer is None:
        return model
    if not config.peft:  # A frozen base cannot grow.
        model = dataclasses.replace(model, vocab_size=max(model.vocab_size, tokenizer.size))
    if not model.end_tokens or tokenizer.end in model.end_tokens:
        return model
    # The pretrained model's config names another end token than the one that training teaches.
    if tokenizer.end is not None:
        return dataclasses.replace(model, end_tokens=(tokenizer.end,))
    not_text = {*tokenizer.special_ids, *tokenizer.encode("\0")[-1:]}
    return dataclasses.replace(
        model, end_tokens=tuple(x for x in model.end_tokens if x in not_text)
    )


def check_tokenizer(config: TrainConfig, tokenizer: Tokenizer | None) -> None:
    if tokenizer is not None and config.model.vocab_size < tokenizer.size:
        if config.peft and config.init_from:
            raise ValueError(
                f"The tokenizer {tokenizer.name} has {tokenizer.size} ids, but the embedding of "
                f"{config.init_from} has {config.model.vocab_size}, and under --peft it is frozen. "
                "Train without --peft, so that the embedding grows, or use a smaller --tokenizer."
            )
        kind = (
            "Tokens are bytes" if tokenizer.name == BYTES else f"The tokenizer is {tokenizer.name}"
        )
        raise ValueError(
            f"{kind}, so --model.vocab-size must be at least {tokenizer.size}, not "
            f"{config.model.vocab_size}."
        )
    # The --tokenizer may be there because the weights have none, or one that is refused.
    with contextlib.suppress(NoTokenizerError, ValueError):
        own = _tokenizer_of_weights(config) if config.tokenizer else None
        if own and tokenizer and own.identity != tokenizer.identity:
            warnings.warn(
                f"The weights learned the ids of {own.name}, and those of {tokenizer.name} mean "
                "other text. Leave --tokenizer out, unless they are to learn all ids anew.",
                stacklevel=2,
            )
