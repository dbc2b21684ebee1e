"""The folder of a run: `run.json`, `metrics.jsonl` and `checkpoints/`."""

import json
import math
from pathlib import Path
from typing import Any

from jaxmp.data.text import Corpus
from jaxmp.training.config import TrainConfig, flag, run_settings

FORMAT_VERSION = 1

# With another value of one of these, a checkpoint would not continue the same run.
_FIXED = (
    *("seed", "precision", "global_batch", "val_fraction"),
    *("optimizer.mu_dtype", "optimizer.nu_dtype"),
    *("model.layers", "model.hidden", "model.heads", "model.mlp_ratio", "model.sequence_length"),
    *("model.vocab_size", "model.tie_embeddings"),
)


class RunFolder:
    """Making one checks that `path` is free, or holds this same run, and writes nothing."""

    def __init__(self, path: Path, config: TrainConfig, corpus: Corpus) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self._record_file = path / "run.json"
        self._settings = run_settings(config)
        self._corpus = {"bytes": len(corpus.tokens), "sha256": corpus.fingerprint()}
        self.changes: list[str] = []
        """Settings that may differ from the stored run's, and do."""
        if self.has_begun():
            self._compare(self._read_record())
        elif path.exists() and (not path.is_dir() or any(not _is_draft(p) for p in path.iterdir())):
            raise ValueError(f"{path} exists and is not a jaxmp run. Use a new or empty --out.")

    def begin(self, step: int) -> None:
        """Records the settings, and drops the metrics after `step`: those steps run again."""
        self.path.mkdir(parents=True, exist_ok=True)
        record = {
            "format_version": FORMAT_VERSION,
            "settings": self._settings,
            "corpus": self._corpus,
        }
        _replace(self._record_file, json.dumps(record, indent=2) + "\n")
        lines = self.metrics.read_text().splitlines(keepends=True) if self.metrics.exists() else []
        _replace(self.metrics, "".join(lines[:step]))

    def log(self, row: dict[str, Any]) -> None:
        """Appends a step's metrics. JSON has no infinity or NaN, so those become null."""
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        with self.metrics.open("a") as file:
            file.write(json.dumps(finite) + "\n")

    def has_begun(self) -> bool:
        return self._record_file.exists()

    def has_checkpoint(self) -> bool:
        return self.checkpoints.is_dir() and any(
            p.name.isdigit() for p in self.checkpoints.iterdir()
        )

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record_file.read_text())
            version = record["format_version"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{self._record_file} is not the record of a jaxmp run. Use another --out."
            ) from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has run format {version}, but this jaxmp reads format "
                f"{FORMAT_VERSION}. Upgrade jaxmp."
            )
        return record

    def _compare(self, record: dict[str, Any]) -> None:
        conflicts: list[str] = []
        defaults = run_settings(TrainConfig())  # For settings that are newer than the run.
        for name, now in self._settings.items():
            before = record["settings"].get(name, defaults[name])
            if name not in ("out", "data") and str(before).lower() != str(now).lower():
                change = f"{flag(name)} was {before} and is now {now}"
                (conflicts if name in _FIXED else self.changes).append(change)
        if record["corpus"] != self._corpus:
            conflicts.append(
                f"--data gave other text ({record['corpus']['bytes']:,} bytes, and now "
                f"{self._corpus['bytes']:,})"
            )
        if conflicts and self.has_checkpoint():
            raise ValueError(
                f"{self.path} holds another run: {'; '.join(conflicts)}. Repeat its settings to "
                "resume it, or use another --out."
            )


def _is_draft(path: Path) -> bool:
    return path.name == "run.json.draft"


def _replace(path: Path, text: str) -> None:
    """Writes `path` whole or not at all."""
    draft = path.with_name(path.name + ".draft")
    draft.write_text(text)
    draft.replace(path)
