"""A transformers checkpoint as `Pretrained`, and the reverse."""

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxmp.models.bert import BERTConfig
from jaxmp.models.config import ModelConfig
from jaxmp.models.hugging_face import converter as settings
from jaxmp.models.hugging_face import names
from jaxmp.models.hugging_face.tensors import WEIGHTS_FILE, Tensors, map_tensors, write_tensors
from jaxmp.models.pretrained import Pretrained, parameter_shapes
from jaxmp.parallel.host_weights import Shapes, Weights, cast
from jaxmp.utils import hub, json_text

CONFIG_FILE, _GENERATION_FILE = "config.json", "generation_config.json"
_GENERATION_IDS = ("eos_token_id", "decoder_start_token_id")


def read(repository: hub.Repository) -> Pretrained:
    where, config, found = repository.name, _read_config(repository), map_tensors(repository)
    if config.blocks > len(found):  # Before anything builds that many.
        raise ValueError(
            f"In {where}, {CONFIG_FILE} calls for {config.blocks} blocks, but there are only "
            f"{len(found)} tensors. Use the config that was saved with the weights."
        )
    tensors = {names.canonical(config.family, name): x for name, x in found.items()}
    if config.tie_embeddings:
        # As in transformers, a stored head that differs from the table is kept.
        is_tied = _merge(tensors, names.TABLES[config.family], names.HEADS[config.family])
        config = dataclasses.replace(config, tie_embeddings=is_tied)
    if isinstance(config, BERTConfig):
        config = dataclasses.replace(config, sentence_order=names.BERT_ORDER_HEAD in tensors)
        # Of the head's two biases, the one that is not in use may be stale.
        biases = [tensors.pop(n) for n in (names.BERT_BIAS, names.BERT_HEAD_BIAS) if n in tensors]
        if biases:
            tensors[names.BERT_BIAS if config.tie_embeddings else names.BERT_HEAD_BIAS] = biases[-1]
    if config.family == "t5":
        for copy in names.T5_TABLE_COPIES:
            if not _merge(tensors, names.TABLES["t5"], copy):
                raise ValueError(f"In {where}, {copy} differs from the shared table. Tie them.")
    return Pretrained(where, config, functools.partial(_find, where, config, tensors))


def write(
    config: ModelConfig, weights: Weights, folder: Path, dtype: np.dtype, **more: Any
) -> None:
    """`more` goes into the config file."""
    stored = settings.to_json(config) | {"dtype": dtype.name} | more
    if own := sorted(weights.keys() ^ parameter_shapes(config).keys()):
        raise ValueError(
            f"The model differs from a plain {config.family.upper()} in the parameter "
            f"{'.'.join(own[0])}, so transformers cannot load it. Save it with jaxmp.Checkpoints."
        )
    parts: dict[str, dict[int, np.ndarray]] = {}
    for path, x in weights.items():
        name, transposed, third = names.link(config, path)
        parts.setdefault(name, {})[third or 0] = cast(x.T if transposed else x, dtype, path)
    tensors = {
        name: np.concatenate([thirds[n] for n in range(3)], -1) if len(thirds) > 1 else thirds[0]
        for name, thirds in parts.items()
    }
    if not stored["tie_word_embeddings"]:
        tensors.setdefault(names.HEADS[config.family], tensors[names.TABLES[config.family]])
    if names.BERT_HEAD_BIAS in tensors:
        tensors[names.BERT_BIAS] = tensors[names.BERT_HEAD_BIAS]
    json_text.write_object(folder / CONFIG_FILE, stored)
    write_tensors(tensors, folder / WEIGHTS_FILE, like=folder / CONFIG_FILE)


def write_generation_config(config: ModelConfig, folder: Path, **more: Any) -> None:
    """Writes the ids at which generation starts and ends. `more` adds to them."""
    ids = settings.generation_ids(config) | more
    json_text.write_object(folder / _GENERATION_FILE, ids)


def _read_config(repository: hub.Repository) -> ModelConfig:
    where = repository.name
    if (stored := repository.settings(CONFIG_FILE)) is None:
        if repository.find(names.ADAPTER_CONFIG_FILE):
            raise ValueError(
                f"{where} is an adapter for peft, not a model. Give the jaxmp run that it came "
                "from, or merge it into its base with peft's merge_and_unload."
            )
        raise repository.missing(CONFIG_FILE, "Give a Hugging Face model, or a jaxmp run.")
    generation = repository.settings(_GENERATION_FILE) or {}
    stored |= {name: x for name in _GENERATION_IDS if (x := generation.get(name)) is not None}
    config = settings.from_json(stored, where)
    if stored.get("auto_map"):
        warnings.warn(
            f"{where} has an auto_map, but jaxmp runs none of the code that comes with a model. It "
            f"is loaded as a plain {config.family.upper()}, which may compute something else.",
            stacklevel=2,
        )
    return config


def _merge(tensors: Tensors, name: str, copy: str) -> bool:
    """Leaves only `name`, unless the two differ."""
    if name in tensors and copy in tensors and not np.array_equal(tensors[name], tensors[copy]):
        return False
    if copy in tensors:
        tensors.setdefault(name, tensors.pop(copy))
    return True


def _find(where: str, config: ModelConfig, tensors: Tensors, shapes: Shapes) -> Weights:
    links = {path: names.link(config, path) for path in parameter_shapes(config)}
    needed = {link.name for link in links.values()}
    if missing := sorted(needed - tensors.keys()):
        raise ValueError(
            f"{where} lacks the tensor{_listed(missing)}. Use a whole checkpoint that has its "
            "language-model head."
        )
    if unused := sorted(n for n in tensors.keys() - needed if not names.UNREAD.fullmatch(n)):
        warnings.warn(
            f"{where}: the model has no use for the tensor{_listed(unused)}.", stacklevel=2
        )
    weights = {}
    for path, shape in shapes.items():
        name, transposed, third = links[path]
        if isinstance(x := tensors[name], str):
            raise ValueError(f"In {where}, {name} is {x}. Use a checkpoint that holds floats.")
        expected = shape if third is None else (*shape[:-1], 3 * shape[-1])
        if x.shape != (expected := expected[::-1] if transposed else expected):
            raise ValueError(
                f"In {where}, {name} has the shape {x.shape}, but {CONFIG_FILE} calls for "
                f"{expected}. Use the config that was saved with the weights."
            )
        weights[path] = x.T if transposed else x if third is None else np.split(x, 3, -1)[third]
    return weights


def _listed(found: list[str]) -> str:
    more = f" and {len(found) - 3} more" if len(found) > 3 else ""
    return f"{'s' * (len(found) > 1)} {', '.join(found[:3])}{more}"
