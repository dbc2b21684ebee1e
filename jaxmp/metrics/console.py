"""What a run shows: a progress bar on a terminal, and plain lines anywhere."""

import contextlib
import os
import sys
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from jaxmp.utils.unprintable import printable

_PLAIN_LINES = 20


class _Output:
    """Standard output, whose loss must not cost a run the steps since its last checkpoint."""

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
            if not isinstance(error, BrokenPipeError):  # As after `| head`, or `| tee` and Ctrl-C.
                _warn(f"Could not write the output: {error.strerror}. The work goes on without it.")


class _Console(Console):
    """A console that no path or sample can drive with control characters of its own."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def plain_console(*, quiet: bool = False) -> Console:
    file: Any = _Output()
    return _Console(
        file=file, highlight=False, markup=False, emoji=False, soft_wrap=True, quiet=quiet
    )


def _warn(text: str) -> None:
    with contextlib.suppress(OSError):
        # Not through the bar's proxy of sys.stderr, which would lead back to standard output.
        stream = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
        print(f"jaxmp: warning: {printable(text)}", file=stream)


class Report:
    """A context manager, within which the bar is shown."""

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
        self._progress.update(self._task, completed=step, description=status)
        name = f"step {step:>{len(str(self._steps))}}/{self._steps}"
        if row["skipped"]:
            self.say(
                f"{name}  skipped: the gradient is not finite (loss {row['loss']:.3f}, "
                f"loss scale {row['loss_scale']:g})"
            )
        is_due = not self._console.is_terminal and step % max(self._steps // _PLAIN_LINES, 1) == 0
        if "val_loss" in row:
            self.say(f"{name}  {status}  validation loss {row['val_loss']:.3f}")
        elif step == 1 or is_due:
            self.say(f"{name}  {status}")
