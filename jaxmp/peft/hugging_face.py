"""Writes a model's LoRA, IA3 or virtual tokens as an adapter of Hugging Face's peft."""

import pathlib
from typing import Any

import numpy as np
from flax import nnx

from jaxmp.models.base import LanguageModel
from jaxmp.models.config import ModelConfig
from jaxmp.models.hugging_face import converter as settings
from jaxmp.models.hugging_face import names
from jaxmp.models.hugging_face.tensors import write_tensors
from jaxmp.parallel.host_weights import cast
from jaxmp.peft.ia3 import IA3, SCALES_INPUT
from jaxmp.peft.lora import LoRA
from jaxmp.peft.method import Arrays, by_adapted_layer, methods_of, named
from jaxmp.peft.ptuning import PTuning
from jaxmp.utils import hub, json_text, trees
from jaxmp.utils.trees import KeyPath

_WEIGHTS_FILE, _PREFIX = "adapter_model.safetensors", "base_model.model"
_TASKS = {"gpt": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM"}

type _Written = tuple[dict[str, Any], dict[str, np.ndarray]]
type _Modules = dict[str, dict[int | None, tuple[str, Arrays]]]
"""For each of transformers' modules, our layers in it by their third: a name and an adapter."""


def write(model: LanguageModel, folder: pathlib.Path, dtype: np.dtype, base: str | None) -> None:
    config = model.config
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
    for path in trees.by_path(nnx.state(model, nnx.Param)):
        if "adapter" not in path and path[0] != "prompt":
            raise ValueError(
                f"The model also trains {trees.name(path)}, which an adapter for peft would lack. "
                "Save it with jaxmp.Checkpoints."
            )
    if "target_modules" in stored:
        stored["fan_in_fan_out"] = config.family == "gpt"
    base, revision = hub.split_revision(base) if base else (None, None)
    shared = {"base_model_name_or_path": base, "inference_mode": True, **_task(config)}
    if revision:
        shared["revision"] = revision
    json_text.write_object(folder / names.ADAPTER_CONFIG_FILE, shared | stored)
    narrow = {name: cast(x, dtype, [name]) for name, x in tensors.items()}
    write_tensors(narrow, folder / _WEIGHTS_FILE, like=folder / names.ADAPTER_CONFIG_FILE)


def _task(config: ModelConfig) -> dict[str, Any]:
    """peft has no task for a masked LM."""
    if config.family in _TASKS:
        return {"task_type": _TASKS[config.family]}
    [architecture] = settings.to_json(config)["architectures"]
    mapping = {"base_model_class": architecture, "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": mapping}


def _modules(model: LanguageModel) -> _Modules:
    arrays = trees.by_path(nnx.state(model, nnx.Param))
    weights: dict[KeyPath, Any] = {path: np.asarray(x, np.float32) for path, x in arrays.items()}
    modules: _Modules = {}
    for path, adapter in by_adapted_layer(weights).items():
        link = names.link(model.config, (*path, "weight"))
        modules.setdefault(link.name.removesuffix(".weight"), {})[link.third] = path[-1], adapter
    return modules


def _lora(method: LoRA, modules: _Modules) -> _Written:
    """GPT-2's query, key and value are one layer there, so their ranks add up."""
    tensors, multiples = {}, dict[str, int]()
    for module, layers in modules.items():
        a = np.concatenate([x["a", "weight"] for _, x in layers.values()], 1)
        b = np.concatenate([_widened(x["b", "weight"], n) for n, (_, x) in layers.items()])
        tensors[f"{_PREFIX}.{module}.lora_A.weight"] = a.T
        tensors[f"{_PREFIX}.{module}.lora_B.weight"] = b.T
        multiples |= {module: len(layers)} if len(layers) > 1 else {}
    return {
        "peft_type": "LORA",
        "r": method.rank,
        "lora_alpha": method.alpha,
        "lora_dropout": method.dropout,
        "target_modules": list(modules),
        "rank_pattern": {module: n * method.rank for module, n in multiples.items()},
        "alpha_pattern": {module: n * method.alpha for module, n in multiples.items()},
    }, tensors


def _ia3(modules: _Modules) -> _Written:
    tensors, on_inputs = {}, []
    for module, layers in modules.items():
        factors = 1 + np.sum([_widened(x["offset",][None], n) for n, (_, x) in layers.items()], 0)
        scales_input = any(SCALES_INPUT[name] for name, _ in layers.values())
        tensors[f"{_PREFIX}.{module}.ia3_l"] = factors if scales_input else factors.T
        on_inputs += [module] * scales_input
    stored = {"peft_type": "IA3", "target_modules": list(modules), "feedforward_modules": on_inputs}
    return stored, tensors


def _ptuning(method: PTuning, model: LanguageModel) -> _Written:
    """As peft itself does, it keeps the table and not the encoder."""
    assert model.prompt is not None
    model.prompt.refresh()
    return {
        "peft_type": "P_TUNING",
        # This task hands the virtual tokens to any model.
        "task_type": _TASKS.get(model.config.family, "FEATURE_EXTRACTION"),
        "num_virtual_tokens": method.tokens,
        "token_dim": model.config.hidden,
        "num_transformer_submodules": 1,
    }, {"prompt_embeddings": np.asarray(model.prompt.table[...])}


def _widened(x: np.ndarray, third: int | None) -> np.ndarray:
    """The columns of `x` in their place among query, key and value, with zeros in the others."""
    if third is None:
        return x
    return np.pad(x, ((0, 0), (third * x.shape[1], (2 - third) * x.shape[1])))
