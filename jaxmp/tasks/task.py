"""What a run learns from: its tokenizer, and its model family's objective on its corpus."""

import contextlib
import dataclasses
import warnings
from pathlib import Path

from jaxmp.checkpoint import run_record, tokenizer_copy
from jaxmp.checkpoint.pretrained import load_tokenizer
from jaxmp.config.schema import TrainConfig
from jaxmp.data import indexed, indexed_files, objectives
from jaxmp.data.corpus import Corpus, doubtful_pieces
from jaxmp.data.sources import Sources
from jaxmp.data.tokenizer import (
    BYTE_VOCABULARY,
    BYTES,
    ByteTokenizer,
    NoTokenizerError,
    Tokenizer,
)
from jaxmp.models import BERTConfig, T5Config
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


def with_end_token(config: TrainConfig, corpus: Corpus, tokenizer: Tokenizer | None) -> TrainConfig:
    """Notes for generation where outputs end, if the tokenizer cannot say."""
    if not corpus.pairs or tokenizer is None or tokenizer.end is not None:
        return config
    ends = tuple(dict.fromkeys((*config.model.end_tokens, _end_of_output(tokenizer))))
    return dataclasses.replace(config, model=dataclasses.replace(config.model, end_tokens=ends))


def _end_of_output(tokenizer: Tokenizer) -> int:
    """Without an end token it is the zero byte, which no text holds."""
    if tokenizer.end is not None:
        return tokenizer.end
    if not (zero := tokenizer.encode("\0")):
        raise ValueError(f"Pairs need an end token, and {tokenizer.name} has none. Use another.")
    return zero[-1]


def make_objective(
    config: TrainConfig, corpus: Corpus, tokenizer: Tokenizer | None
) -> objectives.Objective:
    model, lengths = config.model, config.text_lengths
    if not corpus.pairs and model.family == "gpt":
        return objectives.NextToken(corpus, lengths[0])
    assert tokenizer is not None
    if isinstance(model, BERTConfig):
        if corpus.pairs:
            raise ValueError(
                'BERT does not learn outputs from inputs. Give text, or records with "text"; or '
                "train a T5 or a GPT."
            )
        if model.sentence_order and model.token_types < 2:
            raise ValueError(
                "Sentence order needs 2 token types. Raise --model.token-types, or give "
                "--model.no-sentence-order."
            )
        return objectives.MaskedTokens(
            corpus,
            lengths[0],
            rate=config.mask_rate,
            order=model.sentence_order,
            start=tokenizer.needed("cls_token"),
            separator=tokenizer.needed("sep_token"),
            mask=tokenizer.needed("mask_token"),
            vocabulary=tokenizer.size,
            single_end=tokenizer.is_current,
        )
    end, is_single = _end_of_output(tokenizer), tokenizer.is_current
    if not isinstance(model, T5Config):
        return objectives.DecoderPairs(corpus, lengths[0], end=end, single_end=is_single)
    if corpus.pairs:
        return objectives.EncoderDecoderPairs(
            corpus, lengths, start=model.start_token, end=end, single_end=is_single
        )
    return objectives.SpanCorruption(
        corpus,
        lengths,
        rate=config.mask_rate,
        mean_span=config.mean_span,
        sentinels=tokenizer.sentinels,
        start=model.start_token,
        end=end,
        single_end=is_single,
    )
