"""Reads a run folder: its `run.json`, and through that its model and its tokenizer."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from jaxmp import hub
from jaxmp.data.order import Shuffle
from jaxmp.data.tokenizer import BYTES, ByteTokenizer, NoTokenizerError, Tokenizer
from jaxmp.data.tokenizer_files import read_tokenizer
from jaxmp.models import BERTConfig, GPTConfig, T5Config
from jaxmp.models.config import LearnedPositionsConfig, ModelConfig
from jaxmp.models.pretrained import Pretrained, Shapes, Weights

FORMAT_VERSION = 2
RECORD, CHECKPOINTS, TOKENIZER = "run.json", "checkpoints", "tokenizer"

_FAMILIES = {kind.family: kind for kind in (GPTConfig, T5Config, BERTConfig)}


@dataclasses.dataclass(frozen=True)
class RunRecord:
    folder: Path
    family: str
    settings: dict[str, Any]
    corpus: dict[str, Any]
    """Its "tokens" and their "sha256"."""
    tokens_by: dict[str, str] | None
    """The tokenizer's "name" and "identity", if it is known."""
    shuffle: Shuffle

    def as_json(self) -> str:
        fields = {name: x for name, x in dataclasses.asdict(self).items() if name != "folder"}
        return json.dumps({"format_version": FORMAT_VERSION} | fields, indent=2) + "\n"

    def model_config(self) -> ModelConfig:
        values: dict[str, Any] = {
            name.removeprefix("model."): tuple(x) if isinstance(x, list) else x
            for name, x in self.settings.items()
            if name.startswith("model.")
        }
        return _FAMILIES[self.family](**values)

    def tokenizer(self) -> Tokenizer:
        if self.tokens_by is None:
            raise NoTokenizerError(
                f"{self.folder} was trained on the tokens of an unnamed tokenizer. Name it with "
                "--tokenizer."
            )
        if self.tokens_by["identity"] == BYTES:
            return ByteTokenizer().fit(self.family)
        return read_tokenizer(self.folder / TOKENIZER).fit(self.family)

    def pretrained(self) -> Pretrained:
        if (step := newest_step(self.folder)) is None:
            raise FileNotFoundError(f"{self.folder} has no checkpoint yet. Train it first.")
        # These belong to the machine and the run, not to the weights.
        config = dataclasses.replace(self.model_config(), attention="auto", checkpointing="none")
        if isinstance(config, LearnedPositionsConfig):
            config = dataclasses.replace(config, max_positions=config.positions)

        def find(shapes: Shapes) -> Weights:
            from jaxmp.training.checkpoint import read_weights  # Orbax takes seconds to import.

            return read_weights(self.folder / CHECKPOINTS / str(step), shapes)

        return Pretrained(f"{self.folder}, step {step}", config, find)


def find(folder: hub.Name) -> RunRecord | None:
    """None if `folder` is not a run."""
    folder = Path(folder).expanduser()
    if not (file := folder / RECORD).is_file():
        return None
    try:
        stored = json.loads(file.read_text())
        version = stored.pop("format_version")
        if version in range(1, FORMAT_VERSION + 1):
            return RunRecord(folder, **(_from_format_1(**stored) if version == 1 else stored))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{file} is not the record of a jaxmp run. Use another folder.") from None
    raise ValueError(
        f"{folder} has run format {version}, but this jaxmp reads formats up to "
        f"{FORMAT_VERSION}. Upgrade jaxmp."
    )


def newest_step(folder: Path) -> int | None:
    names = (path.name for path in (folder / CHECKPOINTS).glob("*"))
    return max((int(name) for name in names if name.isdecimal()), default=None)


def _from_format_1(settings: dict[str, Any], corpus: dict[str, Any]) -> dict[str, Any]:
    return {
        "family": "gpt",
        "settings": settings,
        "corpus": {"tokens": corpus["bytes"], "sha256": corpus["sha256"]},
        "tokens_by": {"name": BYTES, "identity": BYTES},
        "shuffle": "table",
    }
