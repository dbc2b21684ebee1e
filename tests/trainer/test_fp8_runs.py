"""Checks what `jaxmp train --precision fp8` says, refuses and stores."""

import gpus
from commands import files, losses, run, train
from jaxmp.trainer import startup

SIZES = "--model.hidden 16 --model.mlp-hidden 24 --val-fraction 0 --optimizer.mu-dtype int8"


def test_a_run_moves_between_fp8_and_bf16_and_names_the_layers_that_stay_in_bf16(tmp_path, capsys):
    out = tmp_path / "run"
    assert train(out, f"{SIZES} --precision fp8 --steps 2") == 0
    printed, warned = capsys.readouterr()
    assert "FP8: 4 of the blocks' 6 linear layers, emulated" in printed
    assert "blocks.0.mlp.up stays in bf16, since FP8 needs a multiple of 16" in printed
    assert not warned

    assert train(out, f"{SIZES} --precision bf16-O2 --steps 4") == 0
    printed = capsys.readouterr().out
    assert "Note: --precision was fp8 and is now bf16-O2." in printed
    assert "FP8" not in printed
    assert run(f"export {out} {tmp_path / 'bf16'}") == 0

    assert train(out, f"{SIZES} --precision FP8 --steps 6") == 0
    assert "Resuming after step 4." in capsys.readouterr().out
    assert losses(out)[5] < losses(out)[3] < losses(out)[1]
    assert run(f"export {out} {tmp_path / 'fp8'}") == 0
    exports = [files(tmp_path / name) for name in ("bf16", "fp8")]
    assert len({tuple(sorted((x.name, len(y)) for x, y in z.items())) for z in exports}) == 1

    assert train(out, f"{SIZES} --precision bf16-O1 --steps 8") == 2
    assert "--precision was FP8 and is now bf16-O1" in capsys.readouterr().err


def test_a_gpu_without_fp8_is_refused_before_anything_is_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(startup, "make_mesh", lambda *sizes: gpus.mesh_of("8.0", *sizes))
    with gpus.attached("8.0"):
        assert train(tmp_path / "run", "--precision fp8") == 2
    assert "(compute capability 8.0). Use the precision bf16-O2" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
