"""Writes a model's LoRA, IA3 or virtual tokens as an adapter of Hugging Face's peft."""

import pathlib
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxmp.models.base import LanguageModel
from jaxmp.models.hugging_face.checkpoint import converter_for
from jaxmp.models.hugging_face.converter import Link
from jaxmp.models.hugging_face.tensors import PendingTensor, write_file
from jaxmp.parallel.host_weights import cast
from jaxmp.peft.hugging_face.settings import (
    CLASSIFIER_TASK,
    CONFIG_FILE,
    PREFIX,
    TASKS,
    WEIGHTS_FILE,
    head_prefix,
)
from jaxmp.peft.ia3 import IA3, SCALES_INPUT
from jaxmp.peft.lora import LoRA
from jaxmp.peft.method import Arrays, by_adapted_layer, methods_of, named
from jaxmp.peft.ptuning import PTuning
from jaxmp.utils import hub, json_text, trees


class _Adapted(NamedTuple):
    """Pairs a linear layer's name with its tensor in transformers and its adapter's weights."""

    name: str
    link: Link
    adapter: Arrays


# It lists our layers in each of transformers' modules. Only a fused QKV has several.
type _Modules = dict[str, list[_Adapted]]
type _Export = tuple[dict[str, Any], dict[str, np.ndarray]]


def write(model: LanguageModel, folder: pathlib.Path, dtype: np.dtype, base: str | None) -> None:
    converter = converter_for(model.config)
    match methods_of(model):
        case (LoRA() as lora,):
            stored, tensors = _lora(lora, _modules(model))
        case (IA3(),):
            stored, tensors = _ia3(_modules(model))
        case (PTuning() as ptuning,):
            stored, tensors = _ptuning(ptuning, model)
        case others:
            raise ValueError(
                f"peft loads one of lora, ia3 and ptuning, but this model has {named(others)}. "
                "Keep its run or checkpoint, which jaxmp loads."
            )
    head = model.config.head_modules
    for path, x in trees.by_path(nnx.state(model, nnx.Param)).items():
        if path[0] in head:
            link = converter.link(model.config, path)
            name = head_prefix(stored["peft_type"]) + link.name
            tensors[name] = np.asarray(x).T if link.transposed else np.asarray(x)
        elif "adapter" not in path and path[0] != "prompt":
            raise ValueError(
                f"The model also trains {trees.name(path)}, which an adapter for peft would lack. "
                "Save it with jaxmp.Checkpoints."
            )
    base, revision = hub.split_revision(base) if base else (None, None)
    task = TASKS[model.config.architecture]
    shared: dict[str, Any] = {
        "base_model_name_or_path": base,
        "inference_mode": True,
        "task_type": task,
    }
    if head:
        stored |= {"task_type": CLASSIFIER_TASK, "modules_to_save": list(head)}
    elif task is None:  # peft has no task for a masked LM, and finds its class by name instead.
        [name] = converter.to_json(model.config)["architectures"]
        shared["auto_mapping"] = {"base_model_class": name, "parent_library": "transformers"}
    if revision:
        shared["revision"] = revision
    json_text.write_object(folder / CONFIG_FILE, shared | stored)
    rounded = {name: PendingTensor.of(cast(x, dtype, [name])) for name, x in tensors.items()}
    write_file(rounded, dtype, folder / WEIGHTS_FILE)


def _modules(model: LanguageModel) -> _Modules:
    arrays = trees.by_path(nnx.state(model, nnx.Param))
    weights = {path: np.asarray(x, np.float32) for path, x in arrays.items()}
    modules: _Modules = {}
    for path, adapter in by_adapted_layer(weights).items():
        link = converter_for(model.config).link(model.config, (*path, "weight"))
        layer = _Adapted(path[-1], link, adapter)
        modules.setdefault(link.name.removesuffix(".weight"), []).append(layer)
    return modules


def _targets(modules: _Modules) -> dict[str, Any]:
    transposed = any(x.link.transposed for layers in modules.values() for x in layers)
    return {"target_modules": list(modules), "fan_in_fan_out": not transposed}


def _lora(method: LoRA, modules: _Modules) -> _Export:
    """Joins the LoRAs of a fused QKV into one, whose rank is the sum of theirs."""
    tensors = {}
    for module, layers in modules.items():
        a = np.concatenate([x.adapter["a", "weight"] for x in layers], 1)
        b = np.concatenate([_pad_to_qkv(x.adapter["b", "weight"], x.link) for x in layers])
        tensors[f"{PREFIX}{module}.lora_A.weight"] = a.T
        tensors[f"{PREFIX}{module}.lora_B.weight"] = b.T
    joined = {module: len(layers) for module, layers in modules.items() if len(layers) > 1}
    return {
        "peft_type": "LORA",
        "r": method.rank,
        "lora_alpha": method.alpha,
        "lora_dropout": method.dropout,
        **_targets(modules),
        "rank_pattern": {module: n * method.rank for module, n in joined.items()},
        "alpha_pattern": {module: n * method.alpha for module, n in joined.items()},
    }, tensors


def _ia3(modules: _Modules) -> _Export:
    tensors = {}
    on_inputs = [module for module, layers in modules.items() if SCALES_INPUT[layers[0].name]]
    for module, layers in modules.items():
        scales = 1 + np.sum([_pad_to_qkv(x.adapter["offset",][None], x.link) for x in layers], 0)
        tensors[f"{PREFIX}{module}.ia3_l"] = scales if module in on_inputs else scales.T
    return {"peft_type": "IA3", **_targets(modules), "feedforward_modules": on_inputs}, tensors


def _ptuning(method: PTuning, model: LanguageModel) -> _Export:
    """Exports the virtual tokens without their encoder, as peft itself does."""
    assert model.prompt is not None
    model.prompt.refresh()
    return {
        "peft_type": "P_TUNING",
        # peft prepends virtual tokens only within a task, and this one fits an encoder.
        "task_type": TASKS[model.config.architecture] or "FEATURE_EXTRACTION",
        "num_virtual_tokens": method.tokens,
        "token_dim": model.config.hidden,
        "num_transformer_submodules": 1,
    }, {"prompt_embeddings": np.asarray(model.prompt.table[...])}


def _pad_to_qkv(x: np.ndarray, link: Link) -> np.ndarray:
    """Pads the columns of `x` with zeros for the other two thirds of a fused QKV projection."""
    if (index := link.qkv_index) is None:
        return x
    return np.pad(x, ((0, 0), (index * x.shape[1], (2 - index) * x.shape[1])))
