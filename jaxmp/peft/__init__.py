"""Parameter-efficient fine-tuning freezes the base model, and trains a few new weights."""

from jaxmp.nn.prompt import InferenceTable
from jaxmp.parallel.weight import Frozen
from jaxmp.peft.adapters import Adapters
from jaxmp.peft.attach import apply, merge
from jaxmp.peft.ia3 import IA3
from jaxmp.peft.lora import LoRA
from jaxmp.peft.ptuning import PTuning

__all__ = ["IA3", "Adapters", "Frozen", "InferenceTable", "LoRA", "PTuning", "apply", "merge"]
