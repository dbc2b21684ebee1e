"""Reads the tensors of an adapter that peft wrote, as changes to the layers of our model."""

import dataclasses
import re
import warnings
from collections.abc import Mapping

import numpy as np

from jaxmp.models.config import ModelConfig
from jaxmp.models.hugging_face.checkpoint import converter_for, view
from jaxmp.models.hugging_face.tensors import Tensors
from jaxmp.models.pretrained import parameter_shapes
from jaxmp.parallel.host_weights import LazyWeights, Weights
from jaxmp.peft.hugging_face.changes import Change, LowRankChange, ScaleChange
from jaxmp.peft.hugging_face.settings import IA3, PREFIX, AdapterSettings, Target
from jaxmp.utils.trees import KeyPath

_LORA = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_LORA = ("lora_embedding_A", "lora_embedding_B")
_MAGNITUDE, _SCALES = "lora_magnitude_vector", "ia3_l"
_PART = re.compile(r"(.*?)\.((?:lora|ia3)_.*)")
_EMBEDDING, _HEAD = ("tokens", "weight"), ("output", "weight")


class StoredAdapter:
    """Holds a LoRA or an IA3, with any weights of the base that were saved beside it.

    Attributes:
        config: is the base's, but the adapter may untie the LM head or resize the vocabulary.
        changes: holds what the adapter does to each layer, by the layer's path.
        replacements: holds the base's weights that it replaces, such as `modules_to_save`.
    """

    def __init__(self, settings: AdapterSettings, tensors: Tensors, base: ModelConfig) -> None:
        self._settings, self._converter, self._base = settings, converter_for(base), base
        modules: dict[str, Tensors] = {}
        whole: Tensors = {}
        for name, x in tensors.items():
            if part := _PART.fullmatch(name := name.removeprefix(PREFIX)):
                modules.setdefault(part[1], {})[part[2]] = x
            else:
                whole[self._converter.canonical_name(name.replace(".base_layer.", "."))] = x
        self.config = self._changed_config({*whole, *map(self._weight_name, modules)}, whole)
        self._shapes = parameter_shapes(self.config)
        self._links = {path: self._converter.link(self.config, path) for path in self._shapes}
        known = {link.name for link in self._links.values()}
        for name in sorted({*whole, *map(self._weight_name, modules)} - known):
            if not re.fullmatch(self._converter.ignored, name):
                raise ValueError(
                    f"The adapter {settings.where} changes {name}, which its base, a "
                    f"{base.display_name()} of {base.blocks} blocks, does not have. Give the base "
                    "that it was trained on as --base."
                )
        self.replacements = {
            path: view(whole[link.name], link, self._shapes[path], settings.where)
            for path, link in self._links.items()
            if link.name in whole
        }
        self.changes = self._changes(modules)

    def merged(self, base: Weights) -> Weights:
        """Returns the weights of a plain model with `config`, each computed when it is read."""

        def read(path: KeyPath) -> np.ndarray:
            if (x := self.replacements.get(path)) is None:
                x = base[path if path in base else _EMBEDDING]  # The head was tied to that.
            change = self.changes.get(path[:-1])
            return x if change is None else change.applied(path[-1], x)

        return LazyWeights(self._shapes, read)

    def _weight_name(self, module: str) -> str:
        return self._converter.canonical_name(f"{module}.weight")

    def _changed_config(self, changed: set[str], whole: Tensors) -> ModelConfig:
        """Returns the config after the changes to the embedding and the head. Updates `whole`."""
        base, settings = self._base, self._settings
        names = [self._converter.link(base, path).name for path in (_EMBEDDING, _HEAD)]
        if not (touched := [name for name in names if name in changed]):
            return base
        if base.architecture != "decoder":
            raise ValueError(
                f"The adapter {settings.where} changes {touched[0]}, which jaxmp supports only in "
                "a decoder. Merge it with peft's merge_and_unload, and load the result."
            )
        if base.tie_embeddings:
            if settings.given.get("ensure_weight_tying"):
                raise settings.unsupported("ensure_weight_tying")
            for name in names:  # Unless peft made a copy of it, one weight serves both layers.
                if name in whole and not settings.has_own_copy(name.removesuffix(".weight")):
                    whole |= {other: whole[name] for other in names if other not in whole}
        shapes = (np.shape(whole[name]) if name in whole else () for name in names)
        rows = {shape[0] if shape else base.vocab_size for shape in shapes}
        if len(rows) > 1:
            raise ValueError(
                f"The adapter {settings.where} resizes only one of {' and '.join(names)}. Save it "
                "with save_embedding_layers=True."
            )
        return dataclasses.replace(base, tie_embeddings=False, vocab_size=rows.pop())

    def _changes(self, modules: Mapping[str, Tensors]) -> dict[KeyPath, Change]:
        where, stored = self._settings.where, {self._weight_name(x): x for x in modules}
        matrices = {p: link for p, link in self._links.items() if len(self._shapes[p]) == 2}
        absent = {x.name for p, x in matrices.items() if p[0] == "blocks"} - stored.keys()
        targets = self._settings.targets([*modules, *(x.removesuffix(".weight") for x in absent)])
        if missing := sorted(targets.keys() - modules.keys()):
            raise ValueError(
                f"The adapter {where} has no tensors for {missing[0]}, which is among its "
                "target_modules. Fetch it again, or give the base that it was trained on as --base."
            )
        if unused := sorted(modules.keys() - targets.keys()):
            warnings.warn(
                f"{where} has tensors for {len(unused)} modules that are not among its targets, "
                f"such as {unused[0]}. As in peft, they are left out.",
                stacklevel=2,
            )
        changes = {}
        for path, link in matrices.items():
            if (module := stored.get(link.name)) in targets:
                changes[path[:-1]] = self._change(path, module, modules[module], targets[module])
        if not changes:
            raise ValueError(f"The adapter {where} adapts no layer of its base. Fetch it again.")
        return changes

    def _change(self, path: KeyPath, module: str, parts: Tensors, target: Target) -> Change:
        settings, link = self._settings, self._links[path]
        inputs, outputs = link._replace(transposed=False).stored_shape(self._shapes[path])
        is_linear = path[0] == "blocks" or link.transposed
        expected: dict[str, tuple[int, ...]]
        if settings.kind == IA3:
            expected = {_SCALES: (1, inputs) if target.is_feedforward else (outputs, 1)}
        else:
            # Our LM head has a row for each of its outputs.
            inputs, outputs = (outputs, inputs) if path == _HEAD else (inputs, outputs)
            names = _LORA if is_linear or path == _HEAD else _EMBEDDING_LORA
            expected = {names[0]: (target.rank, inputs), names[1]: (outputs, target.rank)}
            expected |= {_MAGNITUDE: (outputs,)} if settings.given.get("use_dora") else {}
        if not is_linear and expected.keys() & {_SCALES, _MAGNITUDE}:
            raise ValueError(
                f"The adapter {settings.where} has IA3 or DoRA on {module}, where jaxmp supports "
                "only LoRA. Merge it with peft's merge_and_unload, and load the result."
            )
        found = {name: x if isinstance(x, str) else x.shape for name, x in parts.items()}
        if found != expected:
            raise ValueError(
                f"In {settings.where}, {module} has the tensors {found}, but its settings "
                f"and its base call for {expected}. Give the base that it was trained on as --base."
            )
        x = {name: np.asarray(part) for name, part in parts.items()}
        if settings.kind == IA3:
            scales = x[_SCALES].ravel()
            return ScaleChange(
                scales if target.is_feedforward else link.own_columns(scales), target.is_feedforward
            )
        a, b = x[names[0]].T, link.own_columns(x[names[1]].T)
        if link.qkv_index is not None and target.rank > settings.rank:
            # Our own export joins the query's, key's and value's, each zero in the other thirds.
            is_own = (b != 0).any(1)
            a, b = a[:, is_own], b[is_own]
        magnitude = link.own_columns(x[_MAGNITUDE]) if _MAGNITUDE in x else None
        return LowRankChange(*((b.T, a.T) if path == _HEAD else (a, b)), target.scale, magnitude)
