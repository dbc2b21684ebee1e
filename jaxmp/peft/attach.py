"""Adds PEFT methods to a model and freezes its base, or merges them back into it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from flax import nnx

from jaxmp.models.base import LanguageModel
from jaxmp.models.config import settings_in
from jaxmp.models.families import family_names
from jaxmp.parallel.weight import Frozen, LayerVariable, Weight
from jaxmp.peft.adapters import Adapters
from jaxmp.peft.ia3 import IA3
from jaxmp.peft.lora import LoRA
from jaxmp.peft.merging import changed_weights
from jaxmp.peft.method import LinearMethod, Method, linear_layers, methods_of, named, unmergeable
from jaxmp.peft.ptuning import PTuning
from jaxmp.utils import trees

Kind = Literal["lora", "adapter", "ia3", "ptuning", "adapter+ptuning"]
METHODS: dict[str, type[Method]] = {kind.kind: kind for kind in (LoRA, Adapters, IA3, PTuning)}


def apply[M: LanguageModel](model: M, *methods: Method | str, rngs: nnx.Rngs | None = None) -> M:
    """Adds `methods` to a model of `jaxmp.models`, in place, and returns it.

    The model's own weights become `Frozen`, so the new ones are its only `nnx.Param`s, beside any
    Flax layers that a subclass holds. Each new layer takes the Policy of the layer that it joins.

        peft.apply(model, peft.LoRA(rank=16, targets=("attention", "mlp")))
        peft.apply(other, "adapter+ptuning")  # with their default settings

    Args:
        methods: `LoRA`, `Adapters`, `IA3` or `PTuning`, or their names.
        rngs: initializes the new weights. The default is seed 0.
    """
    if not isinstance(model, LanguageModel):
        raise TypeError(f"peft.apply takes a {family_names()}, not a {type(model).__name__}.")
    if not isinstance(rngs, nnx.Rngs | None):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), not {rngs!r}.")
    if not (new := [method for given in methods for method in _read(given)]):
        raise ValueError("peft.apply needs a method: peft.apply(model, peft.LoRA()).")
    _check_together([*methods_of(model), *new])
    for method in new:
        method.check_fit(model)
    if not methods_of(model):
        _retype(model, Weight, Frozen)
    rngs = nnx.Rngs(0) if rngs is None else rngs
    for method in new:
        method.attach(model, rngs)
    model.methods = (*methods_of(model), *new)
    return model


def merge[M: LanguageModel](model: M) -> M:
    """Moves a model's LoRA or IA3 into its base weights, in place, and returns it.

    The merged weights are computed in fp32 and rounded to the parameter dtype. If no other method
    is left, all weights become trainable again.
    """
    methods = methods_of(model)
    if not (linear := [method for method in methods if isinstance(method, LinearMethod)]):
        raise ValueError(f"Only LoRA and IA3 can be merged, and this model has {named(methods)}.")
    for path, layer in list(linear_layers(model)):
        if layer.adapter is not None:
            weights = {(*path, *name): x for name, x in trees.by_path(nnx.state(layer)).items()}
            for (*_, name), x in changed_weights(linear[0], weights).items():
                held = getattr(layer, name)
                setattr(layer, name, held.replace(x.astype(held.dtype)))
            layer.adapter = nnx.data(None)
    model.methods = tuple(unmergeable(methods))
    if not model.methods:
        _retype(model, Frozen, Weight)
        # A step donates its parameters, and another state may still hold these as its frozen base.
        for weight in trees.variables_by_path(nnx.state(model, Weight)).values():
            weight.set_value(weight.get_value().copy())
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


def _check_together(methods: Sequence[Method]) -> None:
    slots = [LinearMethod if isinstance(x, LinearMethod) else x.kind for x in methods]
    if len(set(slots)) < len(slots):
        raise ValueError(
            f"A model cannot have {named(methods)}: it takes each method once, and LoRA or IA3 but "
            "not both. Merge the first with peft.merge, or start from a fresh model."
        )


def _retype(model: nnx.Module, old: type[LayerVariable], new: type[LayerVariable]) -> None:
    """Replaces each variable of the type `old` with one of the type `new`, in place."""
    made: dict[int, LayerVariable] = {}  # This keeps a tied weight tied.
    for _, module in list(nnx.iter_graph(model)):
        for name, x in list(vars(module).items()) if isinstance(module, nnx.Module) else ():
            if isinstance(x, old):
                value = x.get_raw_value()
                retyped = new(value, grad_dtype=x.grad_dtype, tensor_dim=x.tensor_dim)
                setattr(module, name, made.setdefault(id(x), retyped))
