"""Implements `jaxmp train`."""

import logging
from collections.abc import Sequence

import jax

from jaxmp.cli import interrupts
from jaxmp.cli.settings import parse_run
from jaxmp.trainer import cluster, compilation_cache, gpu_memory


def command(argv: Sequence[str]) -> None:
    config, defaults_to_fit = parse_run(argv)
    config.check()
    if config.cpu_devices is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", config.cpu_devices)
    gpu_memory.set_share(config.memory_fraction)
    cluster.join(config.cluster, uses_gpus=config.cpu_devices is None)
    compilation_cache.turn_on()

    with interrupts.held_back():
        from jaxmp.trainer.loop import Trainer  # This loads Orbax, which --help need not wait for.

    logging.getLogger("absl").addFilter(_is_worth_logging)
    Trainer(config, defaults_to_fit).run()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops the traceback that each Orbax thread logs for a failed save. The run reports it."""
    return "_SignalingThread.run() raised" not in str(record.msg)
