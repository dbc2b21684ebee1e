"""`jaxmp plot`, TensorBoard and the profiler."""

import gzip
import json
import sys

import numpy as np
import pytest
from matplotlib import image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import (
    EventAccumulator as PluginAccumulator,
)

from commands import FIXTURES, rows, run, train
from jaxmp.metrics import plot
from jaxmp.metrics.tensorboard import TensorBoardLog


def write_metrics(folder, losses):
    folder.mkdir()
    with (folder / "metrics.jsonl").open("w") as file:
        for step, loss in enumerate(losses, 1):
            norm = None if loss is None else 10 * step
            row = {"step": step, "loss": loss, "grad_norm": norm, "loss_scale": 2**step}
            row |= {"skipped": loss is None, "tokens_per_second": 100 * step}
            print(json.dumps(row | ({"val_loss": 7} if step == 2 else {})), file=file)
        file.write('{"step": 9, "lo')  # The run is writing it.
    return folder


def test_each_panel_draws_its_metric_of_each_run(tmp_path):
    paths = [write_metrics(tmp_path / "a", [4, 2, None, 1]), write_metrics(tmp_path / "b", [3, 2])]
    figure = plot.draw(plot.read_runs(paths))
    expected = {
        "Loss": ([4, 2, np.nan, 1], [3, 2]),
        "Gradient norm": ([10, 20, np.nan, 40], [10, 20]),
        "Loss scale": ([2, 4, 8, 16], [2, 4]),
        "Throughput": ([100, 200, 300, 400], [100, 200]),
    }
    for panel, (title, series) in zip(figure.axes, expected.items(), strict=True):
        assert panel.get_title("left").startswith(title)
        for line, values in zip(panel.lines, series, strict=True):
            np.testing.assert_array_equal(line.get_xydata(), list(enumerate(values, 1)))
    assert figure.axes[0].collections[0].get_offsets().tolist() == [[2, 7]]
    assert figure.axes[2].collections[0].get_offsets().tolist() == [[3, 8]]
    assert [text.get_text() for text in figure.legends[0].texts] == list(map(str, paths))
    smoothed = plot.draw(plot.read_runs(paths), smooth=2).axes[0].lines[1]
    np.testing.assert_array_equal(smoothed.get_ydata(), [4, 3, np.nan, 1])


def test_the_rate_the_batch_and_each_corpus_get_panels():
    rows = [{"step": n, "learning_rate": n / 8, "global_batch": 2 * n} for n in (1, 2, 3)]
    rows[0] |= {"val_loss": 5, "val_loss/web": 5}
    rows[2] |= {"val_loss": 3, "val_loss/web": 4, "val_loss/code": 2}
    *_, rate, batch, corpora = plot.draw({"run": rows}).axes
    assert rate.lines[0].get_ydata().tolist() == [0.125, 0.25, 0.375]
    assert batch.lines[0].get_ydata().tolist() == [2, 4, 6]
    assert [x.get_xydata().tolist() for x in corpora.lines] == [[[3, 2]], [[1, 5], [3, 4]]]
    assert [(x.get_text(), x.xy) for x in corpora.texts] == [("code", (3, 2)), ("web", (3, 4))]


@pytest.mark.parametrize(("peak", "scale"), [(9, "linear"), (1e30, "log")])
def test_a_diverged_run_hides_no_other_loss(tmp_path, peak, scale):
    runs = plot.read_runs([write_metrics(tmp_path / "a", [3, peak, 6, 5, 4, 3, 2])])
    panel = plot.draw(runs, smooth=3).axes[0]
    assert panel.get_yscale() == scale
    assert panel.lines[1].get_ydata()[-3:].tolist() == [5, 4, 3]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_saved_metrics_are_read_with_one_warning_for_other_lines(tmp_path, encoding):
    text = '{"step": 1}\nnote\n\n\0\0\n{"step": 2}\n'
    (tmp_path / "metrics.jsonl").write_text(text, encoding, newline="\r\n")
    with pytest.warns(UserWarning, match="line 2 is not a step's.*first of 2 such lines") as caught:
        assert plot.read_runs([tmp_path]) == {str(tmp_path): [{"step": 1}, {"step": 2}]}
    assert len(caught) == 1


def test_plot_writes_a_picture(old_run, tmp_path):
    assert run(f"plot {old_run}") == 0
    assert image.imread(old_run / "plot.png").std() > 0
    skipped = write_metrics(tmp_path / "_skipped $x", [None])
    assert run(f"plot --out {tmp_path / 'a/b.SVG'} {FIXTURES / 'run-v3'}", str(skipped)) == 0
    assert "_skipped $x" in (tmp_path / "a/b.SVG").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to draw"),
        ("missing", "There is no missing"),
        ("empty", "holds no step yet"),
        ("run --out run/metrics.jsonl", "End it in .png"),
        ("run --out a.pgf", "End it in .png"),
        ("run/run.json", "run.json is not the metrics of a run"),
        ("run --smooth 0", "--smooth must be at least 1"),
    ],
)
def test_plot_names_what_it_cannot_draw(old_run, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(old_run.parent)
    write_metrics(old_run.parent / "empty", [])
    assert run(f"plot {arguments}") == 2
    assert message in capsys.readouterr().err


def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch, capsys):
    for package in ("matplotlib", "tensorboard"):
        monkeypatch.setitem(sys.modules, package, None)
    assert run(f"plot {tmp_path}") == train(tmp_path, "--tensorboard") == 2
    error = capsys.readouterr().err
    assert '".[plot]"' in error
    assert '".[tensorboard]"' in error
    assert not any(tmp_path.iterdir())


def test_tensorboard_has_each_step_once_and_the_trace_has_three(old_run, capsys):
    assert train(old_run, "--steps 6 --tensorboard") == 0
    (old_run / "checkpoints/6").rename(old_run / "checkpoints/left-out")
    assert train(old_run, "--steps 14 --tensorboard --profile") == 0
    events = EventAccumulator(str(old_run / "tensorboard"), purge_orphaned_data=False).Reload()
    logged = rows(old_run, drop=())
    for name in logged[-1].keys() - {"step"}:
        expected = [(row["step"], np.float32(row[name])) for row in logged if name in row]
        assert [(x.step, x.value) for x in events.Scalars(name)] == expected

    assert f"A trace of steps 10 to 12 is in {old_run / 'profile'}" in capsys.readouterr().out
    [trace] = old_run.glob("profile/plugins/profile/*/*.trace.json.gz")
    traced = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert sorted(int(x["args"]["step_num"]) for x in traced if x.get("name") == "train") == [
        10,
        11,
        12,
    ]
    # The Python tracer, which would slow the host, names its events "$file:line function".
    assert not [x for x in traced if x.get("name", "").startswith("$")]


@pytest.mark.parametrize("reader", [EventAccumulator, PluginAccumulator])
def test_a_tensorboard_that_stays_open_follows_a_resumed_run(tmp_path, reader):
    def start(earlier, later):
        log = TensorBoardLog(tmp_path, [{"step": n, "loss": n} for n in earlier])
        for step in later:
            log.add({"step": step, "loss": 10 * step})
        log.close()

    def shown(board):
        if reader is EventAccumulator:
            return [(x.step, x.value) for x in board.Reload().Scalars("loss")]
        return [(x.step, x.tensor_proto.float_val[0]) for x in board.Reload().Tensors("loss")]

    start([], [1, 2, 3, 4])
    board = reader(str(tmp_path))
    assert len(shown(board)) == 4
    start([1, 2], [3])  # Steps 3 and 4 were not saved, and run again.
    start([1, 2], [3, 4, 5])
    expected = [(1, 1), (2, 2), (3, 30), (4, 40), (5, 50)]
    assert shown(board) == shown(reader(str(tmp_path))) == expected
