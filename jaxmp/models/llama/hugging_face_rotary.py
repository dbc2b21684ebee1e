"""Translates the rotary settings of transformers' config.json to `LlamaConfig`'s, and back.

transformers 4 writes `rope_theta` and a `rope_scaling` object, and transformers 5 writes both into
`rope_parameters`. Release 5 reads either spelling, so an export has the older one.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from jaxmp.models.hugging_face.converter import checked_type, unsupported
from jaxmp.models.llama.model import LlamaConfig

_ORIGINAL = "original_max_position_embeddings"
_KEYS: dict[str, dict[str, type]] = {  # These are the keys of each scaling, with their types.
    "default": {},
    "linear": {"factor": float},
    "llama3": {
        _ORIGINAL: int,
        **dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor"), float),
    },
    "yarn": {
        _ORIGINAL: int,
        **dict.fromkeys(("factor", "beta_fast", "beta_slow", "attention_factor"), float),
        "truncate": bool,
    },
}
_MSCALES = ("mscale", "mscale_all_dim")  # With these, YaRN may give its attention_factor.


def from_json(stored: Mapping[str, Any], positions: int, where: str) -> dict[str, Any]:
    """Returns the `rope_` settings of a model whose max_position_embeddings is `positions`."""
    section = "rope_scaling" if stored.get("rope_scaling") else "rope_parameters"
    inner = checked_type(stored.get(section) or {}, dict, section, where)
    outer = {name: stored.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    given = {name: x for name, x in (outer | inner).items() if x is not None}
    if (share := given.pop("partial_rotary_factor", 1)) != 1:
        raise unsupported("partial_rotary_factor", share, where)
    kind = given.pop("rope_type", given.pop("type", "default"))
    if checked_type(kind, str, f"{section}.rope_type", where) not in _KEYS:
        raise ValueError(
            f"{where} has the rope_type {kind!r} in {section}, which jaxmp does not support. It "
            f"supports {', '.join(_KEYS)}."
        )
    types = {"rope_theta": float, **_KEYS[kind]}
    types |= dict.fromkeys(_MSCALES if kind == "yarn" else (), float)
    if _ORIGINAL in types:  # As in transformers 5, a value outside the section overrules its own.
        given[_ORIGINAL] = stored.get(_ORIGINAL) or given.get(_ORIGINAL, positions)
    given = _without_idle_keys(given, kind, where)
    for name, value in given.items():
        if name not in types:
            raise unsupported(f"{section}.{name}", value, where)
        given[name] = types[name](checked_type(value, types[name], f"{section}.{name}", where))
    if kind == "yarn":
        given = _yarn(given, positions) | {"truncate": bool(inner.get("truncate", True))}
    elif missing := sorted(_KEYS[kind].keys() - given.keys()):
        raise ValueError(f"In {where}, {section} lacks {missing[0]}, which {kind} scaling needs.")
    settings = {_our_name(name): x for name, x in given.items()}
    return settings | {"rope_scaling": "none" if kind == "default" else kind}


def to_json(config: LlamaConfig) -> dict[str, Any]:
    """Returns `rope_theta` and `rope_scaling`."""
    scaling = None
    if config.rope_scaling != "none":
        scaling = {"rope_type": config.rope_scaling}
        for name, kind in _KEYS[config.rope_scaling].items():
            # Older releases warn of `truncate`, so it is written only if it is not the default.
            if (value := getattr(config, _our_name(name))) is not None and value is not True:
                scaling[name] = kind(value)
    return {"rope_theta": float(config.rope_theta), "rope_scaling": scaling}


def _our_name(name: str) -> str:
    return "rope_original_positions" if name == _ORIGINAL else f"rope_{name.removeprefix('rope_')}"


def _without_idle_keys(given: dict[str, Any], kind: str, where: str) -> dict[str, Any]:
    """Drops the keys that published models have, and that transformers reads past."""
    idle = {"finetuned", _ORIGINAL} - _KEYS[kind].keys()
    if kind == "default" and given.get("factor") == 1:
        idle.add("factor")
    if kind == "yarn" and "attn_factor" in given:  # DeepSeek-R1-0528-Qwen3-8B has one.
        idle.add("attn_factor")
        warnings.warn(
            f"{where} has attn_factor = {given['attn_factor']!r} among its rotary settings. As in "
            "transformers, it is left out. YaRN's factor on queries and keys is attention_factor.",
            stacklevel=2,
        )
    return {name: x for name, x in given.items() if name not in idle}


def _yarn(given: dict[str, Any], positions: int) -> dict[str, Any]:
    """Returns YaRN's settings with those that transformers derives, and without the mscales."""
    factor = given.get("factor", positions / max(given[_ORIGINAL], 1))
    derived = {"factor": factor}
    if all(mscales := [given.get(name, 0) for name in _MSCALES]):
        ours, all_dim = (1 + 0.1 * x * math.log(max(factor, 1)) for x in mscales)
        derived["attention_factor"] = ours / all_dim
    unset = [name for name in ("beta_fast", "beta_slow") if not given.get(name)]
    return derived | {name: x for name, x in given.items() if name not in (*_MSCALES, *unset)}
