"""Implements `jaxmp eval`."""

import dataclasses
import json as json_module
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import tyro

from jaxmp.cli.inference import Inference
from jaxmp.cli.inference_settings import Flags
from jaxmp.data.labels import LabelSet
from jaxmp.data.prompts import Prompt
from jaxmp.parallel.multihost import is_primary
from jaxmp.tasks.evaluator import Evaluator
from jaxmp.tasks.registry import common_date, read_task
from jaxmp.tasks.task import Metrics, Task
from jaxmp.utils.unprintable import escaped, printable

_FORMATS = {
    "count": "records: {:,}",
    "tokens": "tokens with a loss: {:,}",
    "bytes": "bytes: {:,}",
    "loss": "loss: {:.4f}",
    "perplexity": "perplexity: {:,.3f}",
    "bits_per_byte": "bits a byte: {:.4f}",
    "accuracy": "accuracy: {:.2%}",
    "macro_f1": "macro F1: {:.4f}",
    "answers": "answers compared: {:,}",
    "exact_match": "exact match: {:.2%}",
}
_LENGTH_STEP, _LONGEST_UNASKED = 64, 4096
_SPARE_TOKENS = 16  # The model may spell an answer with other tokens than the tokenizer does.


def command(
    flags: Annotated[Flags, tyro.conf.arg(name="")],
    exact_match: tyro.conf.FlagCreatePairsOff[bool] = False,
    json: tyro.conf.FlagCreatePairsOff[bool] = False,
) -> None:
    """Measures a model on every record of some data, exactly once.

    Text gets its loss, perplexity and bits a byte, and pairs and conversations get the loss of
    their answers. Labelled records get accuracy, macro F1, a table by class and the confusions.

    Args:
        exact_match: Also generate each output, or each conversation's last answer, and count those
            that equal the record's own.
        json: Print one JSON object.
    """
    inference = Inference(flags)
    task = _read_task(inference, fits_length=flags.model.sequence_length is None)
    prompts = _answered_prompts(inference, task) if exact_match else []
    samples = range(task.test_samples.split(0).kept)
    inference.say([f"Data: {task.corpus}; {task.test_samples.description}", *task.corpus.remarks])
    evaluator = inference.load(task.config)
    # This goes first, since it may refuse a prompt.
    matches = _exact_match(inference, evaluator, prompts, flags.max_tokens) if prompts else {}
    with inference.progress("Evaluating") as progress:
        found = task.test_metrics(dataclasses.replace(evaluator, progress=progress), samples)
    if not math.isfinite(found["loss"]):
        raise inference.not_finite()
    found = {"count": task.tested_records} | found | matches
    if is_primary():
        finite = {name: None if x == math.inf else x for name, x in found.items()}
        print(json_module.dumps(finite) if json else printable("\n".join(_lines(found))))


def _read_task(inference: Inference, *, fits_length: bool) -> Task:
    config, sources, tokenizer = inference.config, inference.sources, inference.tokenizer
    if config.task != "classify":
        task = read_task(
            config, sources, tokenizer, inference.reading, common_date(), inference.bars
        )
        return _with_room(task) if fits_length and task.corpus.kind != "text" else task
    # Hugging Face's datasets give labels as numbers, which their models' id2label names.
    by_number = bool(config.model.head_modules) and not inference.is_run
    labels = LabelSet(config.model.labels, by_number=by_number)
    classifier = inference.labelled(labels)
    if len(classifier.labels) < 2:
        raise ValueError(
            f"From {classifier.corpus.first} on, every record has the label "
            f"{classifier.labels[0]!r}. Name the others too, with --model.labels."
        )
    return classifier


def _with_room(task: Task) -> Task:
    """Lengthens the sequences to hold the longest pair or conversation, if the model allows it."""
    model, corpus = task.config.model, task.corpus
    if len(model.LENGTHS) == 2:
        longest = np.max([(a.max(), b.max()) for a, b in corpus.pair_lengths()], 0).tolist()
    else:
        sums = (np.add.reduceat(x, ends[:-1]) for x, ends in corpus.sequences_by_document())
        longest = [max(int(x.max()) for x in sums)]
    longest[0] += model.sequence_length - task.config.text_lengths[0]
    step = math.lcm(_LENGTH_STEP, task.config.mesh.tensor)
    most = model.positions or max(getattr(model, "max_positions", None) or 0, _LONGEST_UNASKED)
    lengths: dict[str, Any] = {
        name: own if tokens < own else max(own, min((tokens // step + 1) * step, most))
        for name, own, tokens in zip(model.LENGTHS, model.lengths, longest, strict=True)
    }
    config = dataclasses.replace(task.config, model=dataclasses.replace(model, **lengths))
    return dataclasses.replace(task, config=config)


def _answered_prompts(inference: Inference, task: Task) -> list[Prompt]:
    if task.corpus.kind not in ("pairs", "conversations"):
        raise ValueError(
            f"--exact-match needs pairs or conversations, and {task.corpus.name} has "
            f"{task.corpus.kind}. Leave it out."
        )
    if not (answered := [x for x in inference.prompts()[0] if x.can_be_matched]):
        raise ValueError(
            f"No record of {task.corpus.name} ends with an answer in text, so there is nothing to "
            "match. Leave --exact-match out."
        )
    return answered


def _exact_match(
    inference: Inference, evaluator: Evaluator, prompts: Sequence[Prompt], max_tokens: int | None
) -> Metrics:
    """Compares the texts without blanks at their ends. An answer that was cut short is wrong."""
    assert inference.tokenizer is not None
    wanted = [prompt.answer or "" for prompt in prompts]
    max_tokens = (
        max_tokens or max(map(len, inference.tokenizer.encode_many(wanted))) + _SPARE_TOKENS
    )
    found = zip(inference.answers(evaluator, prompts, max_tokens), wanted, strict=True)
    right = sum(x.has_ended and x.text.strip() == text.strip() for x, text in found)
    return {"exact_match": right / len(prompts), "answers": len(prompts)}


def _lines(found: Metrics) -> Iterator[str]:
    """Yields the tables first, so that the totals stay in view after a long one."""
    if classes := found.get("classes"):
        width = max(len("label"), *(len(escaped(label)) for label in classes))
        yield f"{'label':<{width}}  precision  recall     F1  records"
        for label, x in classes.items():
            figures = (
                f"{x['precision']:9.3f}  {x['recall']:6.3f}  {x['f1']:5.3f}  {x['support']:7,}"
            )
            yield f"{escaped(label):<{width}}  {figures}"
        yield ""
    if confusions := found.get("confusions"):
        yield "The commonest confusions:"
        for x in confusions:
            yield f"{x['count']:7,}  {escaped(x['label'])} taken for {escaped(x['predicted'])}"
        yield ""
    yield from (form.format(found[name]) for name, form in _FORMATS.items() if name in found)
