"""Reads peft's adapter_config.json, and refuses the settings that jaxmp cannot follow."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmp.models.hugging_face.converter import checked_type
from jaxmp.utils import patterns

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
"""peft puts this before the names of transformers' tensors."""
TASKS = {"decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM", "encoder": None}
CLASSIFIER_TASK = "SEQ_CLS"
LORA, IA3, PROMPTS = "LORA", "IA3", ("P_TUNING", "PROMPT_TUNING")

_READ: dict[str, type | tuple[type, ...]] = {  # These are the settings that we read.
    **dict.fromkeys(("peft_type", "task_type", "base_model_name_or_path", "revision"), str),
    **dict.fromkeys(("r", "num_virtual_tokens", "num_transformer_submodules"), int),
    **dict.fromkeys(("use_rslora", "use_dora", "ensure_weight_tying"), bool),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), dict),
    **dict.fromkeys(
        ("target_modules", "exclude_modules", "feedforward_modules", "layers_pattern"), (list, str)
    ),
    "layers_to_transform": (list, int),
    "modules_to_save": list,
    "lora_alpha": float,
    "init_lora_weights": (bool, str),
}
_HARMLESS = re.compile(  # These concern training, or say what the tensors show.
    "auto_mapping|peft_version|inference_mode|lora_dropout|fan_in_fan_out|bias|merge_weights"
    "|megatron_core|qalora_group_size|runtime_config|eva_config|velora_config|init_ia3_weights"
    "|token_dim|num_attention_heads|num_layers|encoder_.*|prompt_tuning_init.*|tokenizer_.*"
)
# The other initializations, such as PiSSA, also change the base, and the adapter lacks that change.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_TASK_TYPES = (*TASKS.values(), CLASSIFIER_TASK, "FEATURE_EXTRACTION")
ONLY_KNOWN_HEADS = "It loads only a language model's own head, or a BERT's sequence classifier."


def head_prefix(kind: str) -> str:
    """Returns what precedes a head's tensors. Virtual tokens wrap the model one level less."""
    return PREFIX.removesuffix("model.") if kind in PROMPTS else PREFIX


class Target(NamedTuple):
    """Says how peft adapts one module. `scale` multiplies LoRA's change."""

    rank: int
    scale: float
    is_feedforward: bool


class AdapterSettings:
    """Holds the settings that are not null. Errors call the adapter `where`."""

    def __init__(self, stored: Mapping[str, Any], where: str) -> None:
        self.where = where
        self.given = given = {name: x for name, x in stored.items() if x is not None}
        if given.get("peft_type") not in (kinds := (LORA, IA3, *PROMPTS)):
            raise self.unsupported("peft_type", f"It reads {', '.join(kinds)}.")
        for name, value in given.items():
            if name in _READ:
                self._check_type(name, value)
            elif value and not _HARMLESS.fullmatch(name):
                raise self.unsupported(name)
        if given.get("task_type") not in _TASK_TYPES:
            raise self.unsupported("task_type", ONLY_KNOWN_HEADS)
        if given.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
            raise self.unsupported("init_lora_weights")
        if given.get("num_transformer_submodules", 1) != 1:
            raise self.unsupported("num_transformer_submodules", "Its decoders take no prompt.")
        self.kind: str = given["peft_type"]
        self.rank: int = given.get("r", 8)
        self.alpha: float = given.get("lora_alpha", 8)
        self._check_positive("r", int, self.rank, *given.get("rank_pattern", {}).values())
        self._check_positive("alpha", float, self.alpha, *given.get("alpha_pattern", {}).values())

    def unsupported(self, name: str, fix: str | None = None) -> ValueError:
        fix = fix or "Merge it into its base with peft's merge_and_unload, and load the result."
        return ValueError(
            f"The adapter {self.where} has {name} = {self.given.get(name)!r}, which jaxmp does not "
            f"support. {fix}"
        )

    @property
    def base(self) -> str:
        """Returns the hub name or the folder of the base model."""
        if not (name := self.given.get("base_model_name_or_path")):
            raise ValueError(
                f"The adapter {self.where} does not name its base model. Give it as --base (in "
                "Python, base=)."
            )
        revision = self.given.get("revision")
        return f"{name}@{revision}" if revision and not Path(name).exists() else name

    def plain_alpha(self, alpha: float, rank: int) -> float:
        """Returns the alpha to divide by the rank. rsLoRA divides its own by the rank's root."""
        return alpha * (math.sqrt(rank) if self.given.get("use_rslora") else 1.0)

    def has_own_copy(self, module: str) -> bool:
        """Returns whether peft trained a copy of `module`, which is then tied to no other."""
        return module.endswith(tuple(self.given.get("modules_to_save", ())))

    def targets(self, modules: Sequence[str]) -> dict[str, Target]:
        """Returns those of transformers' linear layers or embeddings that peft adapts."""
        given = self.given
        ranks, alphas = given.get("rank_pattern", {}), given.get("alpha_pattern", {})
        chosen, excluded = self._target_pattern(), _ending_in(given.get("exclude_modules", []))
        copied = rf"(.*\.)?({_any_of(given.get('modules_to_save', []))})(\..*)?"
        feedforward = _ending_in(given.get("feedforward_modules", []), after=".*")
        keyed = {key: rf"(.*\.)?({key})" for key in (*ranks, *alphas)}
        found = patterns.full_matches(
            [chosen, excluded, copied, feedforward, *keyed.values()],
            modules,
            f"{self.where}/{CONFIG_FILE}",
        )

        def of(module: str, by_pattern: Mapping[str, Any], default: Any) -> Any:
            return next((x for k, x in by_pattern.items() if module in found[keyed[k]]), default)

        targets = {}
        for module in found[chosen] - found[excluded] - found[copied]:
            rank, alpha = of(module, ranks, self.rank), of(module, alphas, self.alpha)
            scale = self.plain_alpha(alpha, rank) / rank
            targets[module] = Target(rank, scale, module in found[feedforward])
        return targets

    def _target_pattern(self) -> str:
        """Returns one regex for `target_modules` and `layers_to_transform`."""
        if (targets := self.given.get("target_modules")) is None:
            raise ValueError(f"{self.where}/{CONFIG_FILE} lacks target_modules. Fetch it again.")
        if isinstance(targets, str) and targets.lower() == "all-linear":
            return ".*"
        if isinstance(targets, str) or (layers := self.given.get("layers_to_transform", [])) == []:
            return _ending_in(targets)
        lists = self.given.get("layers_pattern") or r"[^.]*"
        lists = lists if isinstance(lists, str) else "|".join(lists)
        numbers = _any_of(map(str, layers if isinstance(layers, list) else [layers]))
        # Only the first number in a name counts, and a module that is named in full needs none.
        in_layers = rf"(?=(\D*\.)?({lists})\.({numbers})\.)"
        return f"{_any_of(targets)}|{in_layers}{_ending_in(targets)}"

    def _check_type(self, name: str, value: Any) -> None:
        kinds = kinds if isinstance(kinds := _READ[name], tuple) else (kinds,)
        checked_type(value, type(value) if type(value) in kinds else kinds[0], name, self.where)
        for item in value if isinstance(value, list) else ():
            checked_type(item, int if int in kinds else str, f"each of {name}", self.where)

    def _check_positive(self, name: str, kind: type, *values: Any) -> None:
        for value in values:
            if not 0 < checked_type(value, kind, name, self.where) < math.inf:
                raise ValueError(f"In {self.where}, {name} is {value}. It must be above 0.")


def _any_of(names: Any) -> str:
    return "|".join(map(re.escape, names)) or "(?!)"


def _ending_in(names: str | list[str], after: str = r"(.*\.)?") -> str:
    """Returns a regex for a setting that is either a regex, or a list of the ends of names."""
    return names if isinstance(names, str) else f"{after}({_any_of(names)})"
