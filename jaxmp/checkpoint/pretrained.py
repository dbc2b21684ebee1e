"""Loads models and tokenizers from the Hugging Face hub, folders and runs, and saves them."""

import contextlib
import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxmp.checkpoint import peft_folder, run_record, task_file
from jaxmp.checkpoint.adapted import abstract_model
from jaxmp.checkpoint.peft_run import PeftRun
from jaxmp.data.tokenizer import BYTES, NoTokenizerError, Tokenizer
from jaxmp.data.tokenizer.files import read_tokenizer
from jaxmp.engine.abstract_params import abstract_params
from jaxmp.mesh import TENSOR
from jaxmp.models.config import ModelConfig
from jaxmp.models.generation import not_a_tokenizer
from jaxmp.models.hugging_face import checkpoint as hugging_face
from jaxmp.models.pretrained import Pretrained, config_of, weights_of
from jaxmp.nn.prompt import refresh_tables
from jaxmp.parallel.host_weights import shard_weight
from jaxmp.peft.hugging_face import writing as peft_files
from jaxmp.peft.merging import merged_weights
from jaxmp.peft.method import methods_of
from jaxmp.policy import Policy, float_dtype
from jaxmp.utils import hub, json_text, trees


def open_pretrained(name_or_folder: hub.Name, *, base: hub.Name | None = None) -> Pretrained:
    """Opens a model by its hub name or folder, or a run's newest checkpoint, without reading it.

    The result's `config` builds the model, and `TrainStep.init(pretrained=...)` reads the weights.
    A `--peft` run or an adapter of peft's gives its base and its adapter to a model with the same
    methods, and the two merged to any other. `base` says where that base is, if it has moved.
    """
    return _open(name_or_folder, base, adapters=())


def _open(name: hub.Name, base: hub.Name | None, adapters: tuple[str, ...]) -> Pretrained:
    """`adapters` names those that are being opened, each of which has the next as its base."""
    if (own := hub.absolute_name(name)) in adapters:
        raise ValueError(f"{name} cannot be its own base. Give what it began with as --base.")
    open_base = functools.partial(_open, base=None, adapters=(*adapters, own))
    if record := run_record.find(name):
        if record.methods:
            return PeftRun(record, base, open_base)
    elif settings := peft_folder.find_settings(repository := hub.Repository(name)):
        return peft_folder.read(repository, settings, base, open_base)
    if base is not None:
        raise ValueError(f"{name} is neither a --peft run nor an adapter. Leave the base out.")
    return record.pretrained() if record else hugging_face.read(repository)


def load_pretrained(
    name_or_folder: hub.Name,
    policy: Policy | str = "fp32",
    *,
    base: hub.Name | None = None,
    **settings: Any,
) -> Any:
    """Returns a model with the weights of a hub name, a folder of safetensors, or a run.

    No pickle is read, and no code that comes with a model is run. Under `jax.set_mesh` each device
    reads only its shard of each weight. A `--peft` run gives its frozen base with its adapters, and
    so does an adapter of peft's, unless it can only be merged.

    Args:
        policy: a Policy, or the name of a recipe.
        base: where an adapter's base is, if that has moved.
        settings: replace settings of the config that the weights allow, such as `dropout`.
    """
    if isinstance(jax.numpy.zeros(()), jax.core.Tracer):
        raise ValueError(
            "load_pretrained cannot be traced, as by jit or make_train_step. Call it outside; or "
            "build the model from open_pretrained(name).config, and give that to step.init as "
            "pretrained."
        )
    pretrained = open_pretrained(name_or_folder, base=base)
    config = dataclasses.replace(pretrained.config, **settings)
    policy = policy if isinstance(policy, Policy) else Policy.from_name(policy)
    model = abstract_model(config, methods_of(pretrained), policy)
    weights = pretrained.weights_for(model)
    if pretrained.new_modules(config):
        raise ValueError(
            f"{pretrained.name} has no head for these labels. To train a new one, build the model "
            "from open_pretrained(name).config with them, and give that to step.init as pretrained."
        )
    graph, state = nnx.split(model)
    arrays = {
        path: shard_weight(weights, path, like) for path, like in _abstract_weights(model).items()
    }
    refresh_tables(model := nnx.merge(graph, trees.rebuild(state, arrays)))
    return model


def load_tokenizer(name_or_folder: hub.Name, *, base: hub.Name | None = None) -> Tokenizer:
    """Returns the tokenizer of a hub name, a folder, a tokenizer.json, a run, or "bytes".

    It has `encode(text)`, `decode(ids)`, `size`, and `end`, the id that ends an output. An adapter
    without a tokenizer gives its base's, and `base` says where that is, if it has moved.
    """
    if name_or_folder != BYTES and (record := run_record.find(name_or_folder)):
        return record.tokenizer()
    try:
        return read_tokenizer(name_or_folder)
    except NoTokenizerError:
        if not (settings := peft_folder.find_settings(hub.Repository(name_or_folder))):
            raise
    base = base or settings.base
    return record.tokenizer() if (record := run_record.find(base)) else read_tokenizer(base)


def save_pretrained(
    model: Any,
    folder: hub.Name,
    *,
    tokenizer: Tokenizer | None = None,
    dtype: DTypeLike = "float32",
) -> None:
    """Writes a model, or the result of `open_pretrained`, as transformers reads it.

    `folder` must be new or empty. The weights are rounded to `dtype`, with LoRA and IA3 merged into
    them. `tokenizer`, from `load_tokenizer`, is written beside them.
    """
    config, stored_dtype = config_of(model, "save_pretrained takes"), float_dtype(dtype, "dtype")
    with hub.new_folder(folder) as draft:
        ids = _save_tokenizer(tokenizer, config, draft)
        if isinstance(model, Pretrained):
            weights = model.weights()
        else:
            weights = merged_weights(methods_of(model), weights_of(model))
        hugging_face.write(config, weights, draft, stored_dtype, **ids)
        if not config.head_modules:  # A head's labels are in config.json.
            task_file.write_labels(draft, config.labels)
        # transformers 5 gives this type Qwen's tokenizer class, whichever the folder names.
        if tokenizer is not None and hugging_face.converter_for(config).model_type == "qwen2":
            _check_read_back(tokenizer, draft)


def save_adapter(
    model: Any,
    folder: hub.Name,
    *,
    base: hub.Name | None = None,
    tokenizer: Tokenizer | None = None,
    dtype: DTypeLike = "float32",
) -> None:
    """Writes a model's LoRA, IA3 or virtual tokens as Hugging Face's peft reads them.

    `base` is the hub name or folder from which peft's Auto classes load the base model. The other
    arguments are those of `save_pretrained`.
    """
    config, stored_dtype = config_of(model, "save_adapter takes"), float_dtype(dtype, "dtype")
    if isinstance(model, Pretrained):
        raise TypeError("save_adapter takes a model. Use load_pretrained, not open_pretrained.")
    with hub.new_folder(folder) as draft:
        base_name = None if base is None else hub.absolute_name(base)
        peft_files.write(model, draft, stored_dtype, base_name)
        task_file.write_labels(draft, config.labels)
        ids = _save_tokenizer(tokenizer, config, draft)
        if tokenizer is not None and config.architecture != "encoder":
            # The base's config may name another end token than the one that the adapter learned.
            converter = hugging_face.converter_for(config)
            ids = converter.to_generation_json(config) | converter.token_ids(config) | ids
            json_text.write_object(draft / hugging_face.GENERATION_FILE, ids)


def _save_tokenizer(tokenizer: Any, config: ModelConfig, folder: Path) -> dict[str, Any]:
    """Writes the tokenizer, and returns its special ids by their names in config.json."""
    if tokenizer is None:
        return {}
    if not isinstance(tokenizer, Tokenizer):
        raise not_a_tokenizer(tokenizer)
    if tokenizer.fit(config.architecture).size > config.vocab_size:
        warnings.warn(
            f"The tokenizer {tokenizer.name} has {tokenizer.size} ids, but the model's embedding "
            f"has {config.vocab_size}, so the model cannot read the others. Give the tokenizer "
            "that it was trained with, or train it with this one, which grows the embedding.",
            stacklevel=3,
        )
    tokenizer.save(folder)
    ids = {"pad_token_id": tokenizer.role("pad_token")}
    if config.architecture != "encoder" and not config.end_tokens:
        ids["eos_token_id"] = tokenizer.end
    if config.architecture == "decoder":
        # What the tokenizer leaves open stays as the model's source had it.
        kept = hugging_face.converter_for(config).to_generation_json(config)
        others = (kept["bos_token_id"],) if kept else (tokenizer.end, *config.end_tokens)
        starts = (tokenizer.role("bos_token"), *others)
        pads = (ids["pad_token_id"], kept.get("pad_token_id"))
        for name, choices in (("bos_token_id", starts), ("pad_token_id", pads)):
            ids[name] = next((x for x in choices if x is not None), None)
    return ids


def _check_read_back(tokenizer: Tokenizer, folder: Path) -> None:
    """Warns if AutoTokenizer would read another tokenizer from an export than was written."""
    with contextlib.suppress(ValueError):  # The class cannot read this vocabulary at all.
        # jaxmp knows its own bytes again, but transformers does not.
        if tokenizer.identity != BYTES and read_tokenizer(folder).encodes_as(tokenizer):
            return
    warnings.warn(
        f"The export's model_type is qwen2, so transformers' AutoTokenizer reads {tokenizer.name} "
        "as Qwen's tokenizer, which gives other ids. Load it with PreTrainedTokenizerFast, and in "
        "jaxmp give the original as --tokenizer.",
        stacklevel=3,
    )


def _abstract_weights(model: nnx.Module) -> dict[trees.KeyPath, Any]:
    """Returns each weight's shape and dtype, with its sharding on the current mesh."""
    mesh = jax.sharding.get_mesh()
    if TENSOR in mesh.explicit_axes:
        return trees.by_path(abstract_params(model, mesh))
    sharding = jax.numpy.zeros(()).sharding  # This is replicated, or on the default device.
    arrays = trees.by_path(nnx.state(model))
    return {p: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for p, x in arrays.items()}
