"""Turns a model's parameters into `Frozen` variables, and back into what they were."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from flax import nnx

from jaxmp.parallel.weight import Frozen, Weight
from jaxmp.utils import trees

_WAS = "trained_as"
"""Under this name, a frozen variable's metadata has its former type, unless that was `Weight`."""


def freeze(model: nnx.Module, kind: type[nnx.Param[Any]], spared: Collection[str] = ()) -> None:
    """Freezes the parameters of the type `kind`, in place, except in the modules named `spared`.

    They keep their metadata.
    """
    for path, x in trees.variables_by_path(nnx.state(model, kind)).items():
        if not isinstance(x, Weight) and type(x).get_value is not nnx.Param.get_value:
            raise TypeError(
                f"{trees.name(path)} is a {type(x).__name__}, whose own get_value would be lost in "
                "freezing it. Make it an nnx.Param, and transform its value in the layer."
            )

    def frozen(x: Any) -> Any:
        former = {} if type(x) is Weight else {_WAS: type(x)}
        return Frozen.from_metadata(x.get_raw_value(), x.get_metadata() | former)

    _replace(model, kind, frozen, spared)


def thaw(model: nnx.Module) -> None:
    """Makes all frozen weights trainable again, in place."""

    def trainable(x: Frozen) -> Any:
        metadata = x.get_metadata()
        kind = metadata.pop(_WAS, Weight)
        # A step donates its parameters, and another state may still hold these as its frozen base.
        return kind.from_metadata(x.get_raw_value().copy(), metadata)

    _replace(model, Frozen, trainable)


def _replace(
    model: nnx.Module, kind: type, convert: Callable[[Any], Any], spared: Collection[str] = ()
) -> None:
    """Replaces each variable of the type `kind`, also in a list or dict. Tied ones stay tied."""
    nodes = [node for path, node in nnx.iter_graph(model) if not (path and path[0] in spared)]
    new = {id(node): convert(node) for node in nodes if isinstance(node, kind)}
    for node in nodes:
        for name, value in list(vars(node).items()) if isinstance(node, nnx.Pytree) else ():
            held, structure = jax.tree.flatten(
                value, lambda x: isinstance(x, nnx.Variable | nnx.Pytree)
            )
            if any(id(x) in new for x in held):
                setattr(
                    node, name, jax.tree.unflatten(structure, [new.get(id(x), x) for x in held])
                )
