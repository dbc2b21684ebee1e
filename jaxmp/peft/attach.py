"""Adds PEFT methods to a model and freezes its base, or merges them back into it."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from flax import nnx

from jaxmp.models.base import LanguageModel
from jaxmp.models.config import settings_in
from jaxmp.parallel.weight import Frozen, Weight
from jaxmp.peft.adapters import Adapters
from jaxmp.peft.freezing import freeze, thaw
from jaxmp.peft.ia3 import IA3
from jaxmp.peft.lora import LoRA
from jaxmp.peft.merging import merge_layer
from jaxmp.peft.method import LinearMethod, Method, linear_layers, methods_of, named, unmergeable
from jaxmp.peft.ptuning import PTuning
from jaxmp.utils import trees

Kind = Literal["lora", "adapter", "ia3", "ptuning", "adapter+ptuning"]
METHODS: dict[str, type[Method]] = {kind.kind: kind for kind in (LoRA, Adapters, IA3, PTuning)}


def apply[M: nnx.Module](model: M, *methods: Method | str, rngs: nnx.Rngs | None = None) -> M:
    """Adds `methods` to a model, in place, and returns it.

    LoRA takes any NNX model, and the other methods take those of `jaxmp.models`. The model's own
    weights become `Frozen`, so the new ones are its only `nnx.Param`s, beside a BERT classifier's
    head and any Flax layers that a subclass of jaxmp's models holds. Each new layer takes the
    dtypes of the layer that it joins.

        peft.apply(model, peft.LoRA(rank=16, targets=("attention", "mlp")))
        peft.apply(other, "adapter+ptuning")  # with their default settings

    Args:
        methods: `LoRA`, `Adapters`, `IA3` or `PTuning`, or their names.
        rngs: initializes the new weights. The default is seed 0.
    """
    _check_model(model)
    if not isinstance(rngs, nnx.Rngs | None):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), not {rngs!r}.")
    if not (new := [method for given in methods for method in _read(given)]):
        raise ValueError("peft.apply needs a method: peft.apply(model, peft.LoRA()).")
    _check_together([*methods_of(model), *new])
    for method in new:
        method.check_fit(model)
    if not methods_of(model):
        if isinstance(model, LanguageModel):
            freeze(model, Weight, spared=model.config.head_modules)
        else:
            freeze(model, nnx.Param)
    rngs = nnx.Rngs(0) if rngs is None else rngs
    for method in new:
        method.attach(model, rngs)
    model.methods = (*methods_of(model), *new)  # type: ignore[attr-defined]
    return model


def merge[M: nnx.Module](model: M) -> M:
    """Moves a model's LoRA or IA3 into its base weights, in place, and returns it.

    The merged weights are computed in fp32 and rounded to the parameter dtype. If no other method
    is left, all weights become trainable again. An adapted layer whose weight is tied to another
    layer's gets one of its own, with a warning, so that the model computes the same function.
    """
    methods = methods_of(model)
    if not (linear := [method for method in methods if isinstance(method, LinearMethod)]):
        raise ValueError(f"Only LoRA and IA3 can be merged, and this model has {named(methods)}.")
    before = set(trees.by_path(nnx.state(model, Frozen)))  # This has a tied weight once.
    for path, layer in list(linear_layers(model)):
        merge_layer(linear[0], "".join(path[-1:]), layer)
    untied = sorted(trees.by_path(nnx.state(model, Frozen)).keys() - before)
    model.methods = tuple(unmergeable(methods))  # type: ignore[attr-defined]
    if not methods_of(model):
        thaw(model)
    if untied:
        warnings.warn(
            f"Merging has untied {', '.join(map(trees.name, untied))} from another layer's weight, "
            "since an adapter changes only its own layer. To keep a tie, leave its layers out of "
            "lora.targets.",
            stacklevel=2,
        )
    return model


def read_methods(settings: Mapping[str, Any]) -> tuple[Method, ...]:
    """Returns the methods that `--peft` names, from a run's settings by their dotted names."""
    kinds = settings["peft"].split("+") if settings.get("peft") else ()
    return tuple(METHODS[kind](**settings_in(kind, settings)) for kind in kinds)


def _read(given: Method | str) -> list[Method]:
    if isinstance(given, Method):
        return [given]
    if not isinstance(given, str) or not set(kinds := given.lower().split("+")) <= METHODS.keys():
        raise ValueError(
            f"Unknown method {given!r}. Use one of {', '.join(METHODS)}, or settings such as "
            "peft.LoRA(rank=8)."
        )
    return [METHODS[kind]() for kind in kinds]


def _check_model(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"peft.apply takes an nnx.Module, not a {name}. Build the model from the layers of "
            "flax.nnx or jaxmp.nn."
        )
    if getattr(model, "methods", ()) != methods_of(model):
        raise TypeError(
            f"peft.apply records its methods in model.methods, which this {name} uses for "
            "something else. Rename that attribute."
        )
    for path, part in nnx.iter_graph(model):
        if path and isinstance(part, nnx.Module) and methods_of(part):
            raise ValueError(
                f"{trees.name(tuple(map(str, path)))} already has {named(methods_of(part))}, which "
                "this call would freeze. Merge it with peft.merge, or adapt the other parts singly."
            )


def _check_together(methods: Sequence[Method]) -> None:
    slots = [LinearMethod if isinstance(x, LinearMethod) else x.kind for x in methods]
    if len(set(slots)) < len(slots):
        raise ValueError(
            f"A model cannot have {named(methods)}: it takes each method once, and LoRA or IA3 but "
            "not both. Merge the first with peft.merge, or start from a fresh model."
        )
