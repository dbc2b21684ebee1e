"""A quick subset of benchmarks/zero_validation.py."""

import pytest

from zero_validation import compare, holds


@pytest.mark.parametrize(
    ("model", "recipe", "layers"), [("T5", "fp16-O2", 1), ("BERT", "bf16-O2", 2)]
)
def test_zero_changes_no_loss_on_three_axes(model, recipe, layers):
    row = compare(model, recipe, f"--steps 10 --model.layers {layers} --model.dropout 0")
    assert holds(row), row
