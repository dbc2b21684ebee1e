"""A stranger's model folder, given to the commands. What it brings would create a marker file."""

import json
import pickle
import runpy
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxmp
from commands import FIXTURES, losses, run
from helpers import PEERS, assert_same_bits

COMMANDS = {
    "generate": "generate {folder} --prompt a --max-tokens 3",
    "train": "train --init-from {folder} --out {out} --steps 1 --global-batch 1 --mesh.data 1 "
    f"--val-fraction 0 --sample-bytes 0 --data {FIXTURES}/text.txt",
    "export": "export {folder} {out}",
}
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"


@pytest.fixture
def marker(tmp_path):
    yield (path := tmp_path / "marker")
    assert not path.exists()


@pytest.fixture
def pickled(marker):
    class Trap:
        def __reduce__(self):
            return type(marker).touch, (marker,)

    return pickle.dumps(Trap())


@pytest.fixture
def code(marker):
    return f"open({str(marker)!r}, 'w').close()\n"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(PEERS / "gpt", tmp_path / "model")


@pytest.fixture
def assert_refused(folder, tmp_path, capsys):
    def check(*causes):
        for command in COMMANDS.values():
            assert run(command.format(folder=folder, out=tmp_path / "out")) == 2
            [line] = capsys.readouterr().err.splitlines()
            assert all(part in line for part in (str(folder), *causes)), line
            assert not (tmp_path / "out").exists()

    return check


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def move_shard(folder, name):
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    change(folder / INDEX, weight_map={k: name if x == SHARD else x for k, x in index.items()})


def assert_has_its_own_weights(folder):
    assert_same_bits(*(dict(jaxmp.open_pretrained(x).weights()) for x in (folder, PEERS / "gpt")))


def test_the_traps_spring_when_they_are_loaded(marker, pickled, code, tmp_path):
    pickle.loads(pickled)
    marker.unlink()
    (tmp_path / "trap.py").write_text(code)
    runpy.run_path(str(tmp_path / "trap.py"))
    marker.unlink()


def test_weights_in_a_pickle_are_refused(folder, pickled, assert_refused):
    for file in folder.glob("model*"):
        file.unlink()
    (folder / "pytorch_model.bin").write_bytes(pickled)
    assert_refused("has no model.safetensors", "pickle", "save_pretrained")
    (folder / "model.safetensors").write_bytes(pickled)
    assert_refused("model.safetensors is not a whole safetensors file")


def test_an_index_that_names_a_pickle_is_refused(folder, pickled, assert_refused):
    (folder / "pytorch_model.bin").write_bytes(pickled)
    move_shard(folder, "pytorch_model.bin")
    assert_refused(INDEX, "'pytorch_model.bin'", "not a safetensors file")


@pytest.mark.parametrize("place", ["..", "gradients/../..", "{whole}"])
def test_an_index_cannot_reach_outside_its_folder(folder, tmp_path, assert_refused, place):
    shutil.move(folder / SHARD, tmp_path)
    move_shard(folder, name := f"{place.format(whole=tmp_path)}/{SHARD}")
    assert_refused(INDEX, repr(name), "in its own folder")


def test_shards_may_be_links_as_in_the_hubs_cache(folder, tmp_path):
    (folder / SHARD).symlink_to((folder / SHARD).rename(tmp_path / "blob"))
    assert_has_its_own_weights(folder)


def test_an_architecture_that_needs_its_own_code_is_refused(folder, code, assert_refused):
    (folder / "modeling_own.py").write_text(code)
    own = {"model_type": "own", "architectures": ["Own"]}
    change(folder / "config.json", **own, auto_map={"AutoModel": "modeling_own.Own"})
    assert_refused("the architecture Own", "does not support")


@pytest.mark.filterwarnings("always:.*auto_map")
def test_a_known_architecture_loads_without_the_code_beside_it(tmp_path, code, pickled, capsys):
    folder, plain = tmp_path / "model", tmp_path / "plain"
    assert run(f"export {FIXTURES}/run-v1 {plain}") == 0
    shutil.copytree(plain, folder)
    for name in ("__init__", "configuration_own", "modeling_own", "tokenization_own"):
        (folder / f"{name}.py").write_text(code)
    for name in ("pytorch_model.bin", "training_args.bin"):
        (folder / name).write_bytes(pickled)
    classes = {"AutoConfig": "configuration_own.Own", "AutoModelForCausalLM": "modeling_own.Own"}
    change(folder / "config.json", auto_map=classes)
    (folder / "tokenizer_config.json").write_text(
        json.dumps(
            {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": "tokenization_own.Own"}}
        )
    )
    for name, command in COMMANDS.items():
        assert run(command.format(folder=folder, out=tmp_path / name)) == 0
        assert "runs none of the code" in capsys.readouterr().err
    assert len(losses(tmp_path / "train")) == 1
    written = [x / "model.safetensors" for x in (tmp_path / "export", plain)]
    assert written[0].read_bytes() == written[1].read_bytes()
    assert "auto_map" not in (tmp_path / "export/config.json").read_text()
    assert not [x for x in (tmp_path / "export").iterdir() if x.suffix in (".py", ".bin")]


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: b"",
        lambda raw: raw[:40],
        lambda raw: raw[:-1],
        lambda raw: raw + b"\0",
        lambda raw: b"\xff" * 8 + raw[8:],
        lambda raw: raw.replace(b"[16]", b"[99]", 1),
        lambda raw: b"version 1\noid sha256:00\nsize 9000\n",
    ],
    ids=["empty", "half a header", "short", "long", "header length", "shape", "pointer"],
)
def test_a_damaged_shard_is_named(folder, assert_refused, damage):
    (folder / SHARD).write_bytes(damage((folder / SHARD).read_bytes()))
    assert_refused(f"{SHARD} is not a whole safetensors file")


def test_the_index_says_which_of_two_copies_of_a_tensor_counts(folder):
    stale = {"transformer.wpe.weight": np.zeros((32, 16), "f4"), "h.0.attn.bias": np.ones(1, bool)}
    save_file(stale, folder / "stale.safetensors")
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    change(folder / INDEX, weight_map=index | {"h.0.attn.bias": "stale.safetensors"})
    assert_has_its_own_weights(folder)


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        (INDEX, {"weight_map": [SHARD]}, "needs a weight_map"),
        (INDEX, {"weight_map": {"a": 1}}, "needs a weight_map"),
        (INDEX, {"weight_map": {}}, "needs a weight_map"),
        ("config.json", {"architectures": 1}, "architectures must be a list of names"),
        ("config.json", {"architectures": [None]}, "architectures must be a list of names"),
        ("config.json", {"eos_token_id": "</s>"}, "eos_token_id must be an id or a list"),
        ("config.json", {"n_head": 0}, "heads must be at least 1"),
        ("config.json", {"n_layer": 10_000}, "10000 blocks"),
        ("config.json", {"n_layer": 10**9}, "layers must be at most 10,000"),
    ],
)
def test_impossible_settings_are_named(folder, assert_refused, file, settings, cause):
    change(folder / file, **settings)
    assert_refused(cause)
