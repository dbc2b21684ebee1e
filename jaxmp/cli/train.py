"""`jaxmp train`."""

import logging
from collections.abc import Sequence

import jax

from jaxmp.cli import interrupts
from jaxmp.cli.settings import parse_train
from jaxmp.trainer import cluster, compilation_cache


def run(argv: Sequence[str]) -> None:
    config = parse_train(argv)
    config.check()
    if config.cpu_devices is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", config.cpu_devices)
    cluster.join(config.cluster, uses_gpus=config.cpu_devices is None)
    compilation_cache.turn_on()

    with interrupts.held_back():
        from jaxmp.trainer.loop import Trainer  # Here, so that --help does not wait for Orbax.

    logging.getLogger("absl").addFilter(_is_news)
    Trainer(config).run()


def _is_news(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs the traceback of a failed save, whose cause ends the run."""
    return "_SignalingThread.run() raised" not in str(record.msg)
