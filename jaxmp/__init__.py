"""Mixed-precision, ZeRO-sharded training for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxmp.checkpoint.manager import Checkpoints
    from jaxmp.checkpoint.pretrained import (
        load_pretrained,
        load_tokenizer,
        open_pretrained,
        save_adapter,
        save_pretrained,
    )
    from jaxmp.engine.step import make_train_step
    from jaxmp.mesh import make_mesh
    from jaxmp.models.generation import generate
    from jaxmp.optim.adam import ParamGroup, adamw
    from jaxmp.optim.conversion import convert_state, moments
    from jaxmp.optim.loss_scale import DynamicLossScale
    from jaxmp.optim.master import master_params, set_master_params
    from jaxmp.optim.state import AdamState, MasterWeightsState, stats
    from jaxmp.optim.wrapper import with_master_weights
    from jaxmp.parallel.value_and_grad import value_and_grad
    from jaxmp.policy import Policy
    from jaxmp_kernels import SplitArray, join, split

__version__ = "0.1.0"
__all__ = [
    "AdamState",
    "Checkpoints",
    "DynamicLossScale",
    "MasterWeightsState",
    "ParamGroup",
    "Policy",
    "SplitArray",
    "adamw",
    "convert_state",
    "generate",
    "join",
    "load_pretrained",
    "load_tokenizer",
    "make_mesh",
    "make_train_step",
    "master_params",
    "moments",
    "open_pretrained",
    "save_adapter",
    "save_pretrained",
    "set_master_params",
    "split",
    "stats",
    "value_and_grad",
    "with_master_weights",
]

# Flax and Orbax take seconds to import, and the optimizer does without them. The command must also
# be running before JAX is imported, to answer an early Ctrl-C.
_NAMES_BY_MODULE = {
    "jaxmp.mesh": ("make_mesh",),
    "jaxmp.models.generation": ("generate",),
    "jaxmp.optim.adam": ("ParamGroup", "adamw"),
    "jaxmp.optim.conversion": ("convert_state", "moments"),
    "jaxmp.optim.loss_scale": ("DynamicLossScale",),
    "jaxmp.optim.master": ("master_params", "set_master_params"),
    "jaxmp.optim.state": ("AdamState", "MasterWeightsState", "stats"),
    "jaxmp.optim.wrapper": ("with_master_weights",),
    "jaxmp.parallel.value_and_grad": ("value_and_grad",),
    "jaxmp.policy": ("Policy",),
    "jaxmp.checkpoint.manager": ("Checkpoints",),
    "jaxmp.checkpoint.pretrained": (
        *("load_pretrained", "load_tokenizer", "open_pretrained"),
        *("save_adapter", "save_pretrained"),
    ),
    "jaxmp.engine.step": ("make_train_step",),
    "jaxmp_kernels": ("SplitArray", "join", "split"),
}


def __getattr__(name: str) -> Any:
    if name in ("mesh", "models", "nn", "optim", "peft", "policy"):
        return importlib.import_module(f"jaxmp.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(module), name))
    raise AttributeError(f"module 'jaxmp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
