"""Mixed-precision, ZeRO-sharded training for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each name is imported on first use. Flax and Orbax take seconds to import, and the optimizer needs
# neither. The command must also be running before JAX is imported, to answer an early Ctrl-C.
_NAMES_BY_MODULE = {
    "jaxmp.checkpoint.manager": ["Checkpoints"],
    "jaxmp.checkpoint.pretrained": [
        "load_pretrained",
        "load_tokenizer",
        "open_pretrained",
        "save_adapter",
        "save_pretrained",
    ],
    "jaxmp.engine.step": ["make_train_step"],
    "jaxmp.mesh": ["make_mesh"],
    "jaxmp.models.generation": ["generate"],
    "jaxmp.optim.adam": ["adamw"],
    "jaxmp.optim.conversion": ["convert_state", "moments"],
    "jaxmp.optim.groups": ["ParamGroup"],
    "jaxmp.optim.loss_scale": ["DynamicLossScale"],
    "jaxmp.optim.master": ["master_params", "set_master_params"],
    "jaxmp.optim.muon": ["muon"],
    "jaxmp.optim.state": ["AdamState", "MasterWeightsState", "stats"],
    "jaxmp.optim.wrapper": ["with_master_weights"],
    "jaxmp.parallel.value_and_grad": ["value_and_grad"],
    "jaxmp.policy": ["Policy"],
    "jaxmp_kernels": ["SplitArray", "join", "split"],
}

if TYPE_CHECKING:  # Type checkers and editors cannot read the table. To them, `as` is an export.
    from jaxmp.checkpoint.manager import Checkpoints as Checkpoints
    from jaxmp.checkpoint.pretrained import load_pretrained as load_pretrained
    from jaxmp.checkpoint.pretrained import load_tokenizer as load_tokenizer
    from jaxmp.checkpoint.pretrained import open_pretrained as open_pretrained
    from jaxmp.checkpoint.pretrained import save_adapter as save_adapter
    from jaxmp.checkpoint.pretrained import save_pretrained as save_pretrained
    from jaxmp.engine.step import make_train_step as make_train_step
    from jaxmp.mesh import make_mesh as make_mesh
    from jaxmp.models.generation import generate as generate
    from jaxmp.optim.adam import adamw as adamw
    from jaxmp.optim.conversion import convert_state as convert_state
    from jaxmp.optim.conversion import moments as moments
    from jaxmp.optim.groups import ParamGroup as ParamGroup
    from jaxmp.optim.loss_scale import DynamicLossScale as DynamicLossScale
    from jaxmp.optim.master import master_params as master_params
    from jaxmp.optim.master import set_master_params as set_master_params
    from jaxmp.optim.muon import muon as muon
    from jaxmp.optim.state import AdamState as AdamState
    from jaxmp.optim.state import MasterWeightsState as MasterWeightsState
    from jaxmp.optim.state import stats as stats
    from jaxmp.optim.wrapper import with_master_weights as with_master_weights
    from jaxmp.parallel.value_and_grad import value_and_grad as value_and_grad
    from jaxmp.policy import Policy as Policy
    from jaxmp_kernels import SplitArray as SplitArray
    from jaxmp_kernels import join as join
    from jaxmp_kernels import split as split
else:
    __all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)


def __getattr__(name: str) -> Any:
    if name in ("mesh", "models", "nn", "optim", "peft", "policy"):
        return importlib.import_module(f"jaxmp.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(module), name))
    raise AttributeError(f"module 'jaxmp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(set(globals()).union(*_NAMES_BY_MODULE.values()))
