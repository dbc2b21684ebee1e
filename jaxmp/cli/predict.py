"""Implements `jaxmp predict`."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import tyro

from jaxmp.cli.inference import Inference
from jaxmp.cli.inference_settings import Flags
from jaxmp.parallel.multihost import is_primary

_DEFAULT_TOKENS = 256


def command(flags: Annotated[Flags, tyro.conf.arg(name="")]) -> None:
    """Prints a line of JSON for each record, in order.

    A classifier gives the "label" and its "probability", and another model the "text" that it
    generates greedily. Records need no label or output, and each line of a text file is a record.
    """
    inference = Inference(flags)
    is_classifier = inference.config.task == "classify"
    try:
        for line in _labels(inference) if is_classifier else _texts(inference, flags.max_tokens):
            if is_primary():
                print(json.dumps(line), flush=True)
    except BrokenPipeError:  # That is normal after `| head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _labels(inference: Inference) -> Iterator[dict[str, Any]]:
    if not (labels := inference.config.model.labels):
        raise ValueError(
            f"{inference.pretrained.name} was not trained to classify. Name the labels to choose "
            "from, with --model.labels."
        )
    task = inference.labelled(None)
    objective = task.objective()
    inference.say([f"Data: {task.corpus}; {objective.description}", *task.corpus.remarks])
    evaluator = inference.load(task.config)
    with inference.progress("Predicting") as progress:
        evaluator = dataclasses.replace(evaluator, progress=progress)
        # Without labels, the samples are in the order of the records.
        for row in task.log_probabilities(evaluator, objective, range(objective.count)):
            if np.isnan(row).any():
                raise inference.not_finite()
            yield {"label": labels[row.argmax()], "probability": round(float(np.exp(row.max())), 6)}


def _texts(inference: Inference, max_tokens: int | None) -> Iterator[dict[str, Any]]:
    if inference.config.model.architecture == "encoder":
        raise ValueError(
            f"{inference.pretrained.name} neither generates nor classifies. Train a classifier "
            "from it, with `jaxmp train --task classify`."
        )
    prompts, remarks = inference.prompts()
    inference.say([f"Data: {inference.sources.name} ({len(prompts):,} record(s))", *remarks])
    evaluator = inference.load(inference.config)
    for answer in inference.answers(evaluator, prompts, max_tokens or _DEFAULT_TOKENS):
        yield {"text": answer.text}
