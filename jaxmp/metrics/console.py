"""Shows a run's progress, with a bar on a terminal and with plain lines in a log file."""

import contextlib
import os
import sys
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from jaxmp.metrics.jsonl import CORPUS_LOSS
from jaxmp.utils.unprintable import printable

_LINES_WITHOUT_BAR = 20


class _SafeStdout:
    """Switches to /dev/null if standard output fails, so that the run loses no unsaved steps."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):  # That is normal after `| head`.
                _warn(f"Could not write the output: {error.strerror}. The work goes on without it.")


class _Console(Console):
    """Replaces control characters, so that no file name or sample can drive the terminal."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def plain_console(*, quiet: bool = False, stderr: bool = False) -> Console:
    file: Any = sys.stderr if stderr else _SafeStdout()
    return _Console(
        file=file, highlight=False, markup=False, emoji=False, soft_wrap=True, quiet=quiet
    )


def _warn(text: str) -> None:
    with contextlib.suppress(OSError):
        # The progress bar replaces sys.stderr with a proxy that writes to standard output.
        stream = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
        print(f"jaxmp: warning: {printable(text)}", file=stream)


class Report:
    """Prints a run's messages and steps. As a context manager, it shows the progress bar."""

    def __init__(self, steps: int, *, quiet: bool) -> None:
        self._console = plain_console(quiet=quiet)
        self._steps = steps
        self._progress = Progress(
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            "{task.description}",
            TimeRemainingColumn(),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("compiling", total=steps)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def warn(self, text: str) -> None:
        if not self._console.quiet:
            _warn(text)

    def step(self, row: dict[str, Any]) -> None:
        step = row["step"]
        status = f"loss {row['loss']:.3f}  {row['tokens_per_second']:,.0f} tokens/s"
        if "mfu" in row:
            status += f"  MFU {row['mfu']:.1%}"
        else:  # The device's peak is not known.
            status += f"  {row['model_flops_per_second'] / 1e12:.3g} model TFLOP/s"
        self._progress.update(self._task, completed=step, description=status)
        name = f"step {step:>{len(str(self._steps))}}/{self._steps}"
        if row["skipped"]:
            self.say(
                f"{name}  skipped: the gradient is not finite (loss {row['loss']:.3f}, "
                f"loss scale {row['loss_scale']:g})"
            )
        interval = max(self._steps // _LINES_WITHOUT_BAR, 1)
        if "val_loss" in row:
            status += f"  validation loss {row['val_loss']:.3f}"
            if "val_accuracy" in row:
                status += f", accuracy {row['val_accuracy']:.1%}"
            self.say(f"{name}  {status}")
            for key in (key for key in row if key.startswith(CORPUS_LOSS)):
                self.say(f"  {row[key]:.3f} on {key.removeprefix(CORPUS_LOSS)}")
        elif step == 1 or (step % interval == 0 and not self._console.is_terminal):
            self.say(f"{name}  {status}")
