"""Mixed-precision, ZeRO-sharded training for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxmp.mesh import make_mesh
from jaxmp.optim.adam import ParamGroup, adamw
from jaxmp.optim.conversion import convert_state, moments
from jaxmp.optim.loss_scale import DynamicLossScale
from jaxmp.optim.master import master_params, set_master_params
from jaxmp.optim.state import AdamState, MasterWeightsState, stats
from jaxmp.optim.wrapper import with_master_weights
from jaxmp.policy import Policy
from jaxmp_kernels import SplitArray, join, split

if TYPE_CHECKING:
    from jaxmp.models.generation import generate
    from jaxmp.parallel.gradients import value_and_grad
    from jaxmp.training.checkpoint import Checkpoints
    from jaxmp.training.loading import (
        load_pretrained,
        load_tokenizer,
        open_pretrained,
        save_adapter,
        save_pretrained,
    )
    from jaxmp.training.step import make_train_step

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

# These need Flax or Orbax, which take seconds to import and which the optimizer does without.
_LAZY_NAMES = {
    "Checkpoints": "jaxmp.training.checkpoint",
    "generate": "jaxmp.models.generation",
    **dict.fromkeys(
        ("load_pretrained", "load_tokenizer", "open_pretrained", "save_adapter", "save_pretrained"),
        "jaxmp.training.loading",
    ),
    "make_train_step": "jaxmp.training.step",
    "value_and_grad": "jaxmp.parallel.gradients",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "models", "peft"):
        return importlib.import_module(f"jaxmp.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(_LAZY_NAMES[name]), name)
    raise AttributeError(f"module 'jaxmp' has no attribute {name!r}")
