"""One row of benchmarks/zero_validation.py. test_pipeline.py has the other recipes."""

import pytest

from zero_validation import compare, holds


@pytest.mark.slow
def test_zero_changes_no_loss_on_three_axes():
    row = compare("T5", "fp16-O2", "--steps 10 --model.layers 1 --model.dropout 0")
    assert holds(row), row
