"""Picks a run's task by --task, the model's architecture and the kind of its records."""

import dataclasses
import datetime
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from jaxmp.checkpoint import run_record
from jaxmp.config.schema import TrainConfig
from jaxmp.data.corpus import Corpus, open_corpus
from jaxmp.data.indexed_files import read_notes
from jaxmp.data.labels import LabelSet
from jaxmp.data.mapped_file import make_room_for
from jaxmp.data.records import Reading, RecordKind
from jaxmp.data.sources import Sources, find_sources
from jaxmp.data.tokenizer import Tokenizer
from jaxmp.data.tokenizing import NeedsTemplateError
from jaxmp.models.config import Architecture
from jaxmp.parallel.multihost import first_report
from jaxmp.tasks import labelled_data, language_modeling
from jaxmp.tasks.task import Task
from jaxmp.tasks.tokenizer_choice import check_tokenizer, choose_tokenizer

TASKS: dict[tuple[Architecture, RecordKind], type[Task]] = {
    ("decoder", "text"): language_modeling.NextTokenTask,
    ("decoder", "pairs"): language_modeling.DecoderPairsTask,
    ("decoder", "conversations"): language_modeling.ConversationsTask,
    ("encoder-decoder", "text"): language_modeling.SpanCorruptionTask,
    ("encoder-decoder", "pairs"): language_modeling.EncoderDecoderPairsTask,
    ("encoder", "text"): language_modeling.MaskedTokensTask,
}


def task_class(architecture: Architecture, kind: RecordKind) -> type[Task]:
    if (architecture, kind) not in TASKS:
        known = ", ".join(f"{model} on {records}" for model, records in TASKS)
        raise ValueError(
            f"No task trains the {architecture} architecture on {kind}. Give other --data, or "
            f"train another model. The tasks are: {known}. For labelled records, give --task "
            "classify."
        )
    return TASKS[architecture, kind]


def open_tasks(config: TrainConfig, console: Console | None = None) -> list[Task]:
    """Reads the run's tokenizer and records, and returns the task for each of its corpora.

    A run that resumes reads them by the rules, and with the date, that it began with.
    """
    held_out = _validation_sources(config) if config.val_data else Sources("no data")

    def find(paths: Sequence[Path]) -> Sources:
        return find_sources(paths, exclude=config.out).without(held_out)

    sources = find(config.data)
    tokenizer = choose_tokenizer(config, sources)
    check_tokenizer(config, tokenizer)
    resumed = run_record.resumed(config.out, config.branch_from)
    stored = resumed or (run_record.find(config.out) if config.out else None)
    as_released = resumed is not None and resumed.reader == 1
    if as_released and config.chat_template:
        raise ValueError(
            f"{config.out} began without a chat template, and goes on without one. Leave "
            "--chat-template out, or use another --out."
        )
    if tokenizer and as_released:
        tokenizer.document_start = None
    if tokenizer and not config.chat_template:
        tokenizer = _with_prepared_template(tokenizer, sources)
    reading = reading_of(config, tokenizer, chats=not as_released, as_released=as_released)
    today = None if as_released else (stored and stored.day) or common_date()
    if config.task == "classify":
        return [labelled_data.to_train(config, sources, tokenizer, today, console)]
    corpora = [sources]
    if config.data_weights:
        make_room_for(2 * len(sources.prefixes) + 2 * len(config.data))
        corpora = [dataclasses.replace(find([x]), blended=len(config.data)) for x in config.data]
    tasks = [read_task(config, x, tokenizer, reading, today, console) for x in corpora]
    _check_blend([task.corpus for task in tasks])
    return tasks


def _check_blend(corpora: Sequence[Corpus]) -> None:
    first, seen = corpora[0], dict[str, Corpus]()
    for corpus in corpora:
        if corpus.kind != first.kind:
            raise ValueError(
                f"--data-weights cannot blend the {first.kind} of {first.name} with the "
                f"{corpus.kind} of {corpus.name}. Give records of one kind."
            )
        if (twin := seen.setdefault(corpus.fingerprint(), corpus)) is not corpus:
            raise ValueError(
                f"{twin.name} and {corpus.name} are the same corpus. Give it once in --data, with "
                "one of --data-weights."
            )


def validation_task(task: Task, console: Console | None = None) -> Task:
    """Returns the same task on the records of --val-data."""
    sources = _validation_sources(task.config)
    found = read_task(task.config, sources, task.tokenizer, task.reading, task.today, console)
    if found.corpus.kind != task.corpus.kind:
        raise ValueError(
            f"--data has {task.corpus.kind}, but --val-data has {found.corpus.kind}. Give records "
            "of one kind."
        )
    return found


def _validation_sources(config: TrainConfig) -> Sources:
    try:
        return find_sources(config.val_data, exclude=config.out)
    except FileNotFoundError as error:
        kept = "It is --val-data, which a resumed run remembers: give that flag if it has moved."
        raise FileNotFoundError(f"{error} {kept}") from None


def reading_of(
    config: TrainConfig, tokenizer: Tokenizer | None, *, chats: bool, as_released: bool = False
) -> Reading:
    """With `chats`, a decoder whose tokenizer has a chat template takes pairs as conversations."""
    has_template = tokenizer is not None and bool(tokenizer.chat_template)
    return Reading(
        config.text_field,
        config.input_field,
        config.output_field,
        pairs_as_conversations=chats and has_template and config.model.architecture == "decoder",
        as_released=as_released,
    )


def read_task(
    config: TrainConfig,
    sources: Sources,
    tokenizer: Tokenizer | None,
    reading: Reading,
    today: datetime.date | None,
    console: Console | None,
) -> Task:
    """Tokenizes `sources`, and returns the task for their records."""
    if config.task == "classify":
        labels = LabelSet(config.model.labels)
        classifier = labelled_data.read(config, sources, tokenizer, labels, console)
        labelled_data.check_one_text(config, classifier.corpus)
        return classifier
    try:
        corpus = open_corpus(
            sources,
            tokenizer,
            vocab_size=config.model.vocab_size,
            reading=reading,
            today=today,
            console=console,
        )
    except NeedsTemplateError:
        task_class(config.model.architecture, "conversations")  # No template would help a T5.
        raise
    task = task_class(config.model.architecture, corpus.kind)
    return task(config, corpus, tokenizer, reading, today)


def common_date() -> datetime.date:
    """Returns process 0's date, since a job may start at midnight or span time zones."""
    return datetime.date.fromisoformat(str(first_report(datetime.date.today().isoformat())))


def _with_prepared_template(tokenizer: Tokenizer, sources: Sources) -> Tokenizer:
    """Returns the tokenizer with the template of prepared conversations, which the model learns."""
    templates = (read_notes(prefix).get("chat_template") for prefix in sources.prefixes)
    found = next(filter(None, templates), None)
    if found is None or found["template"] == tokenizer.settings.get("chat_template"):
        return tokenizer
    tokenizer = tokenizer.with_template_setting(found["template"], found["name"])
    tokenizer.remarks.append(f"The run takes the prepared data's chat template, {found['name']}")
    return tokenizer
