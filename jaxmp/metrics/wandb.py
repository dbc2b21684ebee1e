"""Logs a run's metrics to Weights & Biases, from a thread, so that no network can delay a step."""

import contextlib
import json
import math
import queue
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxmp.metrics.jsonl import Row
from jaxmp.utils import atomic_io, json_text

TIMEOUT = 30
"""The client has these seconds to connect, and as many to finish its uploads."""


class WandbLog:
    """Continues the record of the run in `folder`, which has so far logged the `earlier` rows.

    `wandb/jaxmp.json` holds the record's "id", and the last "step" that the client has taken. An
    error in the thread is raised by the next `add`, or by `close`.
    """

    def __init__(self, folder: Path, settings: dict[str, Any], earlier: Sequence[Row]) -> None:
        self._folder, self._settings, self._file = folder, settings, folder / "wandb" / "jaxmp.json"
        # A run that starts again from nothing may have other settings, so it gets a new record.
        self._notes: dict[str, Any] = {"id": uuid.uuid4().hex[:16], "step": 0}
        if earlier and self._file.exists():
            self._notes |= json_text.read_object(self._file)
        self._rows, self._error = queue.SimpleQueue[Row | None](), list[Exception]()
        for row in earlier:
            self._rows.put(row)
        self._thread = threading.Thread(target=self._run, name="jaxmp-wandb", daemon=True)
        self._thread.start()

    def add(self, row: Row) -> None:
        if self._error:
            raise self._error.pop()
        self._rows.put(row)

    def close(self) -> None:
        self._rows.put(None)
        waiting = math.inf
        while self._thread.is_alive() and self._rows.qsize() < waiting:  # It is catching up.
            waiting = self._rows.qsize()
            self._thread.join(TIMEOUT + 5)
        if self._error:
            raise self._error.pop()
        if self._thread.is_alive():
            raise TimeoutError(f"it did not answer within {TIMEOUT} s")

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                self._log_rows(stack)
        except Exception as error:
            self._error.append(error)

    def _log_rows(self, stack: contextlib.ExitStack) -> None:
        import wandb

        given = wandb.setup().settings
        # The client would ask for a key, in the middle of the progress bar.
        if given.mode == "online" and not wandb.login(prompt=False, verify=False):
            raise PermissionError("you are not logged in. Run `wandb login`, or `wandb offline`")
        self._file.parent.mkdir(exist_ok=True)
        self._write_notes()
        run = wandb.init(
            project=given.project or "jaxmp",
            name=given.run_name or self._folder.resolve().name,
            id=self._notes["id"],
            resume="allow",
            dir=self._folder,
            reinit="create_new",
            settings=wandb.Settings(
                console="off",
                quiet=True,
                init_timeout=TIMEOUT,
                finish_timeout=TIMEOUT,
                finish_timeout_raises=True,
            ),
        )
        stack.callback(self._write_notes)
        stack.callback(run.finish)
        run.config.update(self._settings, allow_val_change=True)
        # A record takes each step once. Only online can the client say which it has.
        last = self._notes["step"] if run.offline else run.step - 1
        while (row := self._rows.get()) is not None:
            if row["step"] > last:
                run.log({k: x for k, x in row.items() if k != "step"}, row["step"], commit=True)
                self._notes["step"] = row["step"]

    def _write_notes(self) -> None:
        atomic_io.replace(self._file, json.dumps(self._notes) + "\n")
