"""Implements `jaxmp plan`."""

import contextlib
import dataclasses
import gc
import json
from collections.abc import Iterable, Iterator, Sequence

import jax
from rich.console import Console
from rich.progress import track

from jaxmp.checkpoint import run_record
from jaxmp.checkpoint.pretrained import open_pretrained
from jaxmp.cli.settings import parse_plan
from jaxmp.config.schema import TrainConfig
from jaxmp.data.sources import find_sources
from jaxmp.plan import text
from jaxmp.plan.abstract_run import planned_model
from jaxmp.plan.estimate import estimate
from jaxmp.plan.hardware import DEFAULT_SHARE, LARGEST_SHARE
from jaxmp.plan.ranking import rank
from jaxmp.tasks.tokenizer_choice import check_tokenizer, choose_tokenizer


def command(argv: Sequence[str]) -> None:
    jax.config.update("jax_platforms", "cpu")  # Do not disturb a GPU that is in use.
    config, hardware, devices, given_axes, zero_stages, as_json, document = parse_plan(argv)
    _check_inputs(config)
    with _rare_garbage_collection():
        if devices is None:
            plan = estimate(config, hardware, document)
            record, lines = dataclasses.asdict(plan), text.describe_plan(plan, config, hardware)
        else:
            ranking = rank(
                config, devices, hardware, given_axes, zero_stages, _with_progress, document
            )
            record = dataclasses.asdict(ranking)
            lines = text.describe_ranking(ranking, config, hardware)
        shown = "" if as_json else "\n".join(lines)  # The lines are lazy, and trace the step.
    limits = {"default": hardware.limit(DEFAULT_SHARE), "largest": hardware.limit(LARGEST_SHARE)}
    print(json.dumps(record | {"limits": limits}, indent=1) if as_json else shown)


def _check_inputs(config: TrainConfig) -> None:
    """Checks the data, tokenizer and pretrained weights as training would, but reads no corpus."""
    sources = find_sources(config.data, exclude=config.out)
    if not (sources.texts or sources.prefixes):
        raise ValueError(f"There are no files in {sources.name}. Give other paths to --data.")
    check_tokenizer(config, choose_tokenizer(config, sources))
    resumes = run_record.resumed(config.out, config.branch_from) is not None
    if config.init_from is not None and (config.peft or not resumes):
        open_pretrained(config.init_from).check(planned_model(config))


def _with_progress(candidates: list[TrainConfig]) -> Iterable[TrainConfig]:
    console = Console(stderr=True)
    if not console.is_terminal:  # Older releases of rich print a line even for a disabled bar.
        return candidates
    return track(candidates, "Tracing meshes", console=console, transient=True)


@contextlib.contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Speeds up tracing, whose millions of live objects each collection would visit again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
