"""Writes a run's metrics as a TensorBoard event file."""

import contextlib
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path

from jaxmp.metrics.jsonl import Row
from jaxmp.utils import atomic_io

_EVENTS = "events.out.tfevents."


class TensorBoardLog:
    """Replaces the events in `folder` with the `earlier` rows, so that no step appears twice."""

    def __init__(self, folder: Path, earlier: Iterable[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder, self._event = folder, Event
        with atomic_io.writing(folder, fix=""):
            folder.mkdir(exist_ok=True)
            older = list(folder.glob(f"{_EVENTS}*.jaxmp"))
            for events in older:
                # A running TensorBoard stops updating if a file is deleted, so empty it instead.
                os.truncate(events, 0)
            # TensorBoard reads the files in name order, so the new one must sort last.
            times = (int(x.suffixes[-2][1:]) + 1 for x in older if x.suffixes[-2][1:].isdecimal())
            path = folder / f"{_EVENTS}{max([int(time.time()), *times])}.jaxmp"
            # EventFileWriter's thread would print a traceback on a full disk.
            self._writer = RecordWriter(path.open("wb"))
            # A START event makes TensorBoard forget earlier steps, but it ignores the first one.
            start = Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START))
            for event in (Event(wall_time=time.time(), file_version="brain.Event:2"), start, start):
                self._writer.write(event.SerializeToString())
        try:
            for row in earlier:
                self.add(row)
        except OSError:
            self.close()
            raise

    def add(self, row: Row) -> None:
        event = self._event(wall_time=time.time(), step=row["step"])
        for name, value in row.items():
            if name != "step":
                number = value if value is not None and math.isfinite(value) else math.nan
                event.summary.value.add(tag=name, simple_value=number)
        with atomic_io.writing(self._folder, fix=""):
            self._writer.write(event.SerializeToString())
            self._writer.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `add` has flushed each row, or reported it.
            self._writer.close()
