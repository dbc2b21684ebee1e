"""Implements `jaxmp train`."""

import logging
import time
from collections.abc import Sequence

from jaxmp.cli import interrupts
from jaxmp.cli.settings import parse_run
from jaxmp.trainer import devices


def command(argv: Sequence[str]) -> None:
    started = time.monotonic()
    config, defaults_to_fit = parse_run(argv)
    config.check()
    devices.open_devices(config.cpu_devices, config.memory_fraction, config.cluster)

    with interrupts.held_back():
        from jaxmp.trainer.loop import Trainer  # This loads Orbax, which --help need not wait for.

    logging.getLogger("absl").addFilter(_is_worth_logging)
    Trainer(config, defaults_to_fit, started).run()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops the traceback that each Orbax thread logs for a failed save. The run reports it."""
    return "_SignalingThread.run() raised" not in str(record.msg)
