"""Picks a run's task by the model's architecture and the kind of its records."""

from rich.console import Console

from jaxmp.config.schema import TrainConfig
from jaxmp.data.corpus import open_corpus
from jaxmp.data.records import Reading, RecordKind
from jaxmp.data.sources import find_sources
from jaxmp.models.config import Architecture
from jaxmp.tasks import language_modeling
from jaxmp.tasks.task import Task
from jaxmp.tasks.tokenizer_choice import check_tokenizer, choose_tokenizer

TASKS: dict[tuple[Architecture, RecordKind], type[Task]] = {
    ("decoder", "text"): language_modeling.NextTokenTask,
    ("decoder", "pairs"): language_modeling.DecoderPairsTask,
    ("encoder-decoder", "text"): language_modeling.SpanCorruptionTask,
    ("encoder-decoder", "pairs"): language_modeling.EncoderDecoderPairsTask,
    ("encoder", "text"): language_modeling.MaskedTokensTask,
}


def task_class(architecture: Architecture, kind: RecordKind) -> type[Task]:
    if (architecture, kind) not in TASKS:
        known = ", ".join(f"{model} on {records}" for model, records in TASKS)
        raise ValueError(
            f"No task trains the {architecture} architecture on {kind}. Give other --data, or "
            f"train another model. The tasks are: {known}."
        )
    return TASKS[architecture, kind]


def open_task(config: TrainConfig, console: Console | None = None) -> Task:
    """Reads the run's tokenizer and records, and returns the task for them."""
    sources = find_sources(config.data, exclude=config.out)
    tokenizer = choose_tokenizer(config, sources)
    check_tokenizer(config, tokenizer)
    reading = Reading(config.text_field)
    corpus = open_corpus(
        sources, tokenizer, vocab_size=config.model.vocab_size, reading=reading, console=console
    )
    return task_class(config.model.architecture, corpus.kind)(config, corpus, tokenizer)
