"""What a run learns from: its tokenizer, and its model family's objective on its corpus."""

import dataclasses

from jaxmp.config.schema import TrainConfig
from jaxmp.data import objectives
from jaxmp.data.corpus import Corpus
from jaxmp.data.tokenizer import (
    Tokenizer,
)
from jaxmp.models import BERTConfig, T5Config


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
