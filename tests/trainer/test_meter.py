from types import SimpleNamespace

import jaxmp
from jaxmp.config.schema import TrainConfig
from jaxmp.data.phases import Phase, Phases
from jaxmp.trainer import meter


def test_a_step_that_ran_during_the_wait_for_the_one_before_shows_no_false_speed(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(meter, "time", clock)
    config, state = TrainConfig(), SimpleNamespace(step=0, optimizer=jaxmp.adamw(0.1).init([]))
    metrics = SimpleNamespace(loss=1, grad_norm=1, loss_scale=1, skipped=False)
    measuring, seconds = (
        meter.Meter(config, state, jaxmp.make_mesh(), Phases([Phase(0, config.global_batch)])),
        [],
    )
    for step, (wait, is_newest) in enumerate([(9, 0), (4, 1), (2, 0), (0.01, 1), (1, 1)], 1):
        clock.now += wait
        row = measuring.row(step, metrics, 0.001, 1e9, 64, is_newest=is_newest)
        seconds.append(config.global_batch * 64 / row["tokens_per_second"])
    assert [round(x, 2) for x in seconds] == [9, 4, 2, 2, 1]
