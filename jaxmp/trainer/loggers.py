"""Passes a run's metrics on to TensorBoard and Weights & Biases, neither of which can stop it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

from jaxmp.config.schema import TrainConfig
from jaxmp.metrics import jsonl
from jaxmp.metrics.tensorboard import TensorBoardLog
from jaxmp.metrics.wandb import TIMEOUT, WandbLog
from jaxmp.parallel.multihost import is_primary
from jaxmp.trainer.run_folder import RunFolder
from jaxmp.utils import extras


class Log(Protocol):
    def add(self, row: jsonl.Row) -> None: ...

    def close(self) -> None: ...


# Each name is that of a setting, a package, an extra, and a folder within the run's.
_LOGS: dict[str, Callable[[RunFolder, list[jsonl.Row]], Log]] = {
    "tensorboard": lambda run, rows: TensorBoardLog(run.path / "tensorboard", rows),
    "wandb": lambda run, rows: WandbLog(run.path, run.record.settings, rows),
}


def check_installed(config: TrainConfig) -> None:
    for name in _LOGS:
        if getattr(config, name):
            extras.require(name, name)


class Loggers:
    """Opens the run's loggers on process 0, and gives them the steps so far. Use it in `with`."""

    def __init__(self, config: TrainConfig, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._names = [name for name in _LOGS if getattr(config, name) and is_primary()]
        self._folder, self._warn, self._open = folder, warn, dict[str, Log]()
        self.closing_seconds = TIMEOUT if config.wandb else 0

    def __enter__(self) -> None:
        for name in self._names:
            with self._dropping_on_failure(name):
                self._open[name] = _LOGS[name](self._folder, jsonl.read(self._folder.metrics))

    def __exit__(self, *_: object) -> None:
        for name in list(self._open):
            with self._dropping_on_failure(name):
                self._open.pop(name).close()

    def add(self, row: jsonl.Row) -> None:
        for name, log in list(self._open.items()):
            with self._dropping_on_failure(name):
                log.add(row)

    @contextlib.contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(
                f"--{name} has failed: {str(error).rstrip('. ') or type(error).__name__}. The run "
                f"goes on without it. {jsonl.NAME} has every step, and the next start sends them."
            )
            if log := self._open.pop(name, None):
                with contextlib.suppress(Exception):
                    log.close()
