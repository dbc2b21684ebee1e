"""Presents a loss function or a Linen module, with its parameters, as a model of the engine.

The engine matches arrays by their paths. `FunctionalModel` keeps the user's own pytree, with a
variable around each array, so the state has the user's paths and structure.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax
import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.sharding import AbstractMesh

from jaxmp.engine import losses, streams
from jaxmp.utils.trees import PyTree, is_variable

_LINEN_DROPOUT = (linen.Dropout, linen.MultiHeadDotProductAttention)
_AS_FUNCTION = "pass a function loss(params, batch) that calls its apply and returns the mean loss"


class FunctionalModel(nnx.Module):
    """Computes `function(tree, batch, keys)`. The function may have a `count`, as a model may."""

    def __init__(self, function: "_Function | _Linen", tree: PyTree) -> None:
        self.function, self.tree = nnx.static(function), nnx.data(tree)

    @property
    def count(self) -> Any:
        return self.function.count

    def loss(self, batch: PyTree, keys: jax.Array | None) -> Any:
        # A box's axis names would become sharding constraints, which a rank's program cannot have.
        return self.function(jax.tree.map(_unboxed, self.values(), is_leaf=_is_box), batch, keys)

    def values(self) -> PyTree:
        """Returns the user's own pytree."""
        return jax.tree.map(_as_given, self.tree, is_leaf=is_variable)

    def select(self, keep: Callable[[Any], bool]) -> PyTree:
        """Returns `tree` with None for each other variable. Linen collections go as a whole."""
        tree = self.tree
        kept = jax.tree.map(lambda x: x if keep(x) else None, tree, is_leaf=is_variable)
        if isinstance(self.function, _Linen) and "params" in tree:
            return type(tree)({name: x for name, x in kept.items() if jax.tree.leaves(x)})
        return kept

    def with_params(self, params: PyTree) -> "FunctionalModel | Callable[[], FunctionalModel]":
        """Returns a model like this one, or a function that makes one if `params` is one."""
        return _source(self.function, params)


def adapt(model: Any, params: PyTree) -> Any:
    """Returns the engine's model for `make_train_step`'s arguments. An NNX model stays as it is."""
    if isinstance(model, type) and issubclass(model, linen.Module):
        raise TypeError(
            f"Give an instance of the Linen module, {model.__name__}(...), and params=."
        )
    if getattr(model, "__func__", None) is linen.Module.apply:
        raise TypeError(
            "Give the Linen module itself, not its apply, and give it a method loss(batch). Or "
            f"{_AS_FUNCTION}."
        )
    if params is None:
        return model
    if isinstance(model, linen.Module):
        return _source(_Linen(model), params)
    if isinstance(model, nnx.Module | type) or not callable(model):
        raise TypeError(
            "params= goes with a Linen module or a function loss(params, batch), but the model is "
            f"{model if isinstance(model, type) else type(model)}. An NNX model holds its own "
            "parameters, so leave params= out for it."
        )
    return _source(_Function(model), params)


class _Function:
    """Wraps `loss(params, batch)`."""

    count = None

    def __init__(self, loss: Callable[..., Any]) -> None:
        name = getattr(loss, "__name__", "loss")
        self._loss, self._options = loss, losses.options_of(loss, ("params", "batch"), name)

    def __call__(self, params: PyTree, batch: PyTree, keys: jax.Array | None) -> Any:
        return losses.call(self._loss, self._options, keys, params, batch)


class _Linen:
    """Wraps a Linen module whose method `loss`, or else `__call__`, takes a batch."""

    def __init__(self, module: linen.Module) -> None:
        self._module, self._name = module, type(module).__name__
        self._method = "loss" if hasattr(type(module), "loss") else "__call__"
        self.count = module.count if losses.has_count(module) else None
        if not callable(method := getattr(module, self._method, None)):
            raise TypeError(f"{self._name} has no method loss(batch). Add one, or {_AS_FUNCTION}.")
        self._options = losses.options_of(method, ("batch",), f"{self._name}.{self._method}")

    def __call__(self, given: PyTree, batch: PyTree, keys: jax.Array | None) -> Any:
        # Linen falls back on "params" for a stream of any other name.
        first, second = jax.random.split(streams.microbatch_key(keys))
        rngs = {"params": first, "dropout": second}

        def apply(batch: PyTree, **options: Any) -> Any:
            variables = given if "params" in given else {"params": given}
            return self._module.apply(variables, batch, method=self._method, rngs=rngs, **options)

        with linen.intercept_methods(_setting_mode(keys is not None)):
            if self._method == "loss":
                return losses.call(apply, self._options, keys, batch)
            fix = f"Give {self._name} a method loss(batch), or {_AS_FUNCTION}."
            try:
                loss = losses.call(apply, self._options, keys, batch)
            except (flax.errors.FlaxError, NotImplementedError):
                raise
            except Exception as error:
                raise TypeError(
                    f"{self._name} has no method loss, so the step called it on the whole batch, "
                    f"which failed ({error}). {fix}"
                ) from error
        if getattr(loss, "shape", None) != ():
            raise TypeError(f"{self._name} returns more than one number, so not a loss. {fix}")
        return loss


def _source(function: _Function | _Linen, params: PyTree) -> Any:
    if not (callable(params) and jax.tree_util.all_leaves([params])):
        return FunctionalModel(function, _as_variables(function, params))
    try:
        inspect.signature(params).bind()
    except TypeError:
        raise TypeError(
            "params= takes the parameters, or a function of no arguments that makes them, such as "
            "lambda: module.init(key, batch)."
        ) from None

    def make() -> FunctionalModel:
        # Under the step's mesh, Linen would look for the axes that a Partitioned box names.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return FunctionalModel(function, _as_variables(function, params()))

    return make


def _as_variables(function: _Function | _Linen, params: PyTree) -> PyTree:
    """Marks what trains: the floating-point arrays, but not those of Linen's other collections."""
    if isinstance(function, _Linen) and not isinstance(params, Mapping):
        raise TypeError(
            f"A Linen module's params= is what its init returns, not a {type(params).__name__}."
        )
    has_collections = isinstance(function, _Linen) and "params" in params

    def wrap(path: Any, x: Any) -> nnx.Variable[Any]:
        value = x.get_raw_value() if isinstance(x, nnx.Param) else x
        if _is_nnx(value) or not (hasattr(value, "dtype") or isinstance(value, int | float)):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is a {type(x).__name__}, but params= takes a "
                "pytree of arrays, or of nnx.Params as in nnx.state(model, nnx.Param). Give an NNX "
                "model with other state in place of the loss function, and keep anything else in "
                "the function's closure."
            )
        is_table = has_collections and path[0].key != "params"
        trains = jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact) and not is_table
        return (nnx.Param if trains else nnx.Variable)(value, given_as=jax.tree.structure(x))

    return jax.tree.map_with_path(wrap, params, is_leaf=_is_nnx)


def _as_given(x: nnx.Variable[Any]) -> Any:
    """Returns the array, within the user's own `nnx.Param` if it came in one."""
    return jax.tree.unflatten(x.given_as, [x.get_raw_value()])


def _setting_mode(training: bool) -> Any:
    """Returns a Linen interceptor that does for its dropout what `streams.set_mode` does."""

    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__" or not isinstance(layer, _LINEN_DROPOUT):
            return call(*args, **kwargs)
        if isinstance(layer, linen.Dropout):
            if not training:
                return args[0] if args else kwargs["inputs"]
            kwargs = dict(zip(("inputs", "deterministic", "rng"), args, strict=False)) | kwargs
            args = ()
        if layer.deterministic is None:
            if not training or kwargs.get("deterministic") is None:
                kwargs = kwargs | {"deterministic": not training}
        elif not training and not layer.deterministic and layer.dropout_rate:
            # Linen's modules are immutable, and refuse an argument that repeats an attribute.
            object.__setattr__(layer, "deterministic", True)
            try:
                return call(*args, **kwargs)
            finally:
                object.__setattr__(layer, "deterministic", False)
        return call(*args, **kwargs)

    return intercept


def _is_nnx(x: Any) -> bool:
    return isinstance(x, nnx.Variable | nnx.Module)


def _is_box(x: Any) -> bool:
    return isinstance(x, linen.Partitioned)


def _unboxed(x: Any) -> Any:
    return x.unbox(apply_constraint=False) if _is_box(x) else x
