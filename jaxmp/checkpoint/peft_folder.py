"""Reads an adapter in the format of Hugging Face's peft, with its base.

An adapter that one of our methods can express stays an adapter. Any other, such as DoRA or one
with its own LM head, is merged into its base as the weights are read.
"""

import dataclasses
import warnings
from collections.abc import Callable

import numpy as np

from jaxmp.checkpoint import task_file
from jaxmp.checkpoint.adapted import Adapted
from jaxmp.models.config import ModelConfig
from jaxmp.models.hugging_face.checkpoint import CONFIG_FILE, GENERATION_FILE, converter_for, view
from jaxmp.models.hugging_face.converter import end_tokens
from jaxmp.models.hugging_face.tensors import Tensors, has_weights, map_file
from jaxmp.models.pretrained import Pretrained, parameter_shapes
from jaxmp.parallel.host_weights import LazyWeights, Shapes, Weights, joined
from jaxmp.peft.hugging_face import settings as peft_settings
from jaxmp.peft.hugging_face.changes import as_method
from jaxmp.peft.hugging_face.reading import StoredAdapter
from jaxmp.peft.hugging_face.settings import PROMPTS, WEIGHTS_FILE, AdapterSettings
from jaxmp.peft.method import Method
from jaxmp.peft.ptuning import PTuning
from jaxmp.utils import hub


class PeftFolder(Adapted):
    def __init__(
        self, name: str, config: ModelConfig, base: Pretrained, method: Method, weights: Weights
    ) -> None:
        super().__init__(name, config, (method,))
        self._base, self._weights = base, weights

    def base_and_adapter(self) -> tuple[Weights, Weights]:
        return self._base.weights(self.config), self._weights


def find_settings(repository: hub.Repository) -> AdapterSettings | None:
    """Returns the settings of the adapter in `repository`, or None if it is not an adapter."""
    has_config = repository.find(CONFIG_FILE)
    if (stored := repository.settings(peft_settings.CONFIG_FILE)) is None:
        return None
    if has_config and has_weights(repository):
        warnings.warn(
            f"{repository.name} holds both a whole model and an adapter, which is left out. To "
            "apply the adapter, move it to a folder of its own.",
            stacklevel=2,
        )
        return None
    return AdapterSettings(stored, repository.name)


def read(
    repository: hub.Repository,
    settings: AdapterSettings,
    base_name: hub.Name | None,
    open_base: Callable[[hub.Name], Pretrained],
) -> Pretrained:
    """Opens the adapter on the base `base_name`, or by default on the one that it names."""
    if (file := repository.find(WEIGHTS_FILE)) is None:
        raise repository.missing(
            WEIGHTS_FILE,
            "jaxmp reads no pickle, such as adapter_model.bin, since that can run code. If you "
            "trust the weights, convert them with peft's save_pretrained.",
        )
    tensors, base_name = map_file(file), base_name or settings.base
    try:
        base = open_base(base_name)
    except (FileNotFoundError, ValueError) as error:
        raise (FileNotFoundError if isinstance(error, OSError) else ValueError)(
            f"{repository.name} holds only an adapter, and its base {base_name} cannot be read. "
            f"Give another as --base (in Python, base=). ({error})"
        ) from None
    name, config = f"{repository.name} on {base.name}", base.config
    if ends := end_tokens(repository.settings(GENERATION_FILE) or {}, repository.name):
        config = dataclasses.replace(config, end_tokens=ends)
    head: Weights = {}
    if settings.given.get("task_type") == peft_settings.CLASSIFIER_TASK:
        config, head = _take_head(repository, settings, tensors, base)
    if settings.kind in PROMPTS:
        method, weights = _prompt(settings, tensors, config)
        return PeftFolder(name, config, base, method, joined(weights, head))
    adapter = StoredAdapter(settings, tensors, config)
    alpha = settings.plain_alpha(settings.alpha, settings.rank)
    if not adapter.replacements and (
        ours := as_method(adapter.changes, parameter_shapes(config), settings.rank, alpha)
    ):
        return PeftFolder(name, config, base, ours[0], joined(ours[1], head))

    def merged(shapes: Shapes) -> Weights:
        return LazyWeights(shapes, adapter.merged(joined(base.weights(config), head)).__getitem__)

    return Pretrained(name, adapter.config, merged)


def _take_head(
    repository: hub.Repository, settings: AdapterSettings, tensors: Tensors, base: Pretrained
) -> tuple[ModelConfig, Weights]:
    """Returns a classifier's config and its head's weights, which it removes from `tensors`."""
    converter, prefix = converter_for(base.config), peft_settings.head_prefix(settings.kind)
    if not (modules := dataclasses.replace(base.config, labels=("any",)).head_modules):
        raise settings.unsupported("task_type", peft_settings.ONLY_KNOWN_HEADS)
    last = prefix + converter.link(base.config, (modules[-1], "weight")).name
    count = next(iter(np.shape(tensors.get(last, 0))), 1)
    # peft stores no names, so without ours the labels have the base's or transformers' defaults.
    labels = task_file.read(repository).get("model.labels") or base.config.labels
    labels = labels if len(labels) == count else [f"LABEL_{number}" for number in range(count)]
    config, head = dataclasses.replace(base.config, labels=tuple(labels)), {}
    for path, shape in parameter_shapes(config).items():
        link = converter.link(config, path)
        if path[0] in modules and prefix + link.name in tensors:
            head[path] = view(tensors.pop(prefix + link.name), link, shape, settings.where)
        elif path[0] in base.new_modules(config):
            raise ValueError(
                f"Neither the adapter {settings.where} nor its base has {link.name}. Save it with "
                f"{path[0]} among its modules_to_save."
            )
    return config, head


def _prompt(
    settings: AdapterSettings, tensors: Tensors, config: ModelConfig
) -> tuple[Method, Weights]:
    """peft stores only the virtual tokens, so they become a prompt without an encoder."""
    tokens = settings.given.get("num_virtual_tokens", 0)
    found = {name: x if isinstance(x, str) else x.shape for name, x in tensors.items()}
    if found != (expected := {"prompt_embeddings": (tokens, config.hidden)}):
        raise ValueError(
            f"The adapter {settings.where} has the tensors {found}, but jaxmp reads only "
            f"{expected} for this base. Give the base that it was trained on as --base."
        )
    table = np.asarray(tensors["prompt_embeddings"])
    weights: Weights = {("prompt", "encoder", "embedding"): table, ("prompt", "table"): table}
    return PTuning(tokens, "embedding"), weights
