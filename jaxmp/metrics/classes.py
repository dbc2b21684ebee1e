"""Computes a classifier's accuracy, F1 and confusions, as scikit-learn defines them."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

_MOST_CONFUSIONS = 10


def class_metrics(true: np.ndarray, predicted: np.ndarray, labels: Sequence[str]) -> dict[str, Any]:
    """Returns the metrics of classes that are given as indices into `labels`.

    A class that is neither true nor predicted for any record is left out, also from the macro
    average. A precision or a recall with nothing to divide by is 0.

    >>> found = class_metrics(np.array([0, 0, 1]), np.array([0, 1, 1]), ["a", "b", "c"])
    >>> round(found["macro_f1"], 3), found["confusions"]
    (0.667, [{'label': 'a', 'predicted': 'b', 'count': 1}])
    """
    is_right = true == predicted
    support, chosen, right = (
        np.bincount(x, minlength=len(labels)).tolist() for x in (true, predicted, true[is_right])
    )
    classes: dict[str, dict[str, float]] = {
        label: {
            "precision": right[n] / max(chosen[n], 1),
            "recall": right[n] / max(support[n], 1),
            "f1": 2 * right[n] / (support[n] + chosen[n]),
            "support": support[n],
        }
        for n, label in enumerate(labels)
        if support[n] or chosen[n]
    }
    mistakes = collections.Counter(zip(true[~is_right], predicted[~is_right], strict=True))
    commonest = sorted(mistakes, key=lambda pair: (-mistakes[pair], pair))[:_MOST_CONFUSIONS]
    return {
        "accuracy": float(is_right.mean()),
        "macro_f1": sum(x["f1"] for x in classes.values()) / len(classes),
        "classes": classes,
        "confusions": [
            {"label": labels[a], "predicted": labels[b], "count": mistakes[a, b]}
            for a, b in commonest
        ],
    }
