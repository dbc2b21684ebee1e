from types import SimpleNamespace

import numpy as np
import pytest

from jaxmp.cli.settings import parse_train
from jaxmp.config.schedule import Stages, make_schedule
from jaxmp.config.schema import run_settings
from jaxmp.trainer.resuming import with_original_schedule

STEPS = np.arange(1, 111)
COSINE = 0.1 + 0.45 * (1 + np.cos(np.pi * np.clip((STEPS - 10) / 90, 0, 1)))


def rates(flags):
    config = parse_train(f"--steps 100 --optimizer.learning-rate 1 {flags}".split())
    config.check()
    return np.asarray(make_schedule(config)(STEPS - 1))


@pytest.mark.parametrize(
    ("flags", "corners"),
    [
        ("constant", {0: 0, 10: 1}),
        ("constant --optimizer.warmup-steps 0", {0: 1}),
        ("linear", {0: 0, 10: 1, 100: 0.1}),
        ("linear --optimizer.decay-steps 50 --optimizer.final-ratio 0", {0: 0, 5: 1, 50: 0}),
        ("wsd", {0: 0, 10: 1, 80: 1, 100: 0.1}),
        ("wsd --optimizer.stable-steps 99", {0: 0, 10: 1, 99: 1, 100: 0.1}),
        ("wsd --optimizer.warmup-steps 200", {0: 0, 200: 1}),
    ],
)
def test_a_schedule_is_the_lines_between_its_corners(flags, corners):
    expected = np.interp(STEPS, list(corners), list(corners.values()))
    np.testing.assert_allclose(rates(f"--optimizer.schedule {flags}"), expected, rtol=1e-6)


def test_the_default_is_a_cosine():
    np.testing.assert_allclose(rates(""), np.minimum(STEPS / 10, COSINE), rtol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer.stable-steps 50", "needs --optimizer.schedule wsd"),
        ("--optimizer.schedule wsd --optimizer.stable-steps 100", "before the decay's, step 100"),
        ("--optimizer.schedule wsd --optimizer.stable-steps 9", "warm-up's end, step 10"),
        ("--optimizer.momentum 0.9", "needs --optimizer.name muon"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        rates(flags)


@pytest.mark.parametrize(
    ("before", "steps", "stable"),
    [
        ("constant", 1100, 1000),  # The last fifth would start at 880.
        ("constant", 2000, 1600),
        ("wsd", 1100, 1000),
        ("wsd --steps 1100", 1100, 880),
        ("wsd --steps 1100 --optimizer.stable-steps 950", 1100, 950),
    ],
)
def test_a_decay_that_follows_the_peak_starts_from_it(before, steps, stable):
    first = parse_train(f"--steps 5000 --optimizer.schedule {before}".split())
    stored = SimpleNamespace(settings=run_settings(first), step=1000, last_step=1000)
    config = parse_train(f"--steps {steps} --optimizer.schedule wsd".split())
    found = Stages.of(run_settings(with_original_schedule(config, stored)))
    assert found == ("wsd", first.steps // 10, stable, steps)
