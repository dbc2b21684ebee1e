"""Lets a module derive frozen values from its trained parameters, to read during evaluation."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import ClassVar

import jax
from flax import nnx

from jaxmp.utils.trees import KeyPath

_reads_derived = jax.make_user_context(False)


class DerivingModule(nnx.Module):
    """Caches a function of its parameters in the `Frozen` attributes that `derived` names.

    Training leaves these values stale, so whoever reads or saves them calls `refresh` first.
    """

    derived: ClassVar[tuple[str, ...]]

    def refresh(self) -> None:
        """Computes the derived values again, in place."""
        raise NotImplementedError

    @property
    def reads_derived(self) -> bool:
        return bool(_reads_derived.value)


def reading_derived() -> AbstractContextManager[None]:
    """Makes modules read their derived values, for a caller that takes no gradient."""
    return _reads_derived(True)


def deriving_modules(model: nnx.Module) -> Iterator[tuple[KeyPath, DerivingModule]]:
    for path, node in nnx.iter_graph(model):
        if isinstance(node, DerivingModule):
            yield tuple(map(str, path)), node
