"""peft wrote the adapters and gave their logits: see fixtures/peers/make_peft_adapters.py."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmp
from commands import run
from helpers import PEERS, assert_close
from jaxmp import peft
from jaxmp.models.pretrained import weights_of
from tuned_models import CASES, tuned

ADAPTERS = PEERS / "peft_adapters"
ANSWERS = dict(np.load(ADAPTERS / "answers.npz"))
IDS = ANSWERS.pop("ids")
KEPT = {  # These stay adapters, and the others are merged.
    **dict.fromkeys(("default", "all-linear", "patterns", "layers"), "lora"),
    **dict.fromkeys(("gpt-lora", "t5-lora", "bert-lora"), "lora"),
    **{"ia3": "ia3", "prompt": "ptuning", "p-tuning": "ptuning"},
}


@pytest.fixture(autouse=True)
def beside_the_bases(monkeypatch):
    monkeypatch.chdir(PEERS)


def logits(model):
    return jax.jit(lambda model: model(*[IDS] * len(model.INPUTS)))(model)


def changed(tmp_path, case="default", **changes):
    file = shutil.copytree(ADAPTERS / case, tmp_path / case) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return file.parent


@pytest.mark.parametrize("case", ANSWERS)
def test_logits_equal_pefts(case):
    model = jaxmp.load_pretrained(ADAPTERS / case)
    assert [method.kind for method in model.methods] == ([KEPT[case]] if case in KEPT else [])
    assert_close(logits(model), ANSWERS[case], 2e-5)


@pytest.mark.parametrize("case", ["patterns", "grown"])
def test_an_export_is_merged(case, tmp_path):
    assert run(f"export {ADAPTERS / case} {tmp_path}") == 0
    assert_close(logits(jaxmp.load_pretrained(tmp_path)), ANSWERS[case], 2e-5)


def test_a_plain_lora_keeps_its_settings():
    [method] = jaxmp.open_pretrained(ADAPTERS / "default").methods
    assert method == peft.LoRA(rank=2, alpha=5, targets=("query", "value"))


@pytest.mark.parametrize("case", CASES)
def test_our_own_exports_load_again(case):
    model = tuned(case)
    if model.prompt is not None:  # Its encoder is not exported.
        model.prompt.refresh()
    pretrained = jaxmp.open_pretrained(PEERS / "adapters" / case, base=PEERS / CASES[case][0])
    found, expected = pretrained.base_and_adapter()[1], weights_of(model)
    paths = [path for path in expected if "adapter" in path or path == ("prompt", "table")]
    assert {path for path in found if "encoder" not in path} == set(paths)
    assert_close([found[path] for path in paths], [expected[path] for path in paths], 1e-5)


def test_the_commands_take_the_tokenizer_from_the_base(tmp_path, capsys):
    base, tokenizer = tmp_path / "base", jaxmp.load_tokenizer("bytes")
    model = jaxmp.load_pretrained("llamas/llama", vocab_size=264)
    jaxmp.save_pretrained(model, base, tokenizer=tokenizer)
    adapter = changed(tmp_path, base_model_name_or_path=str(base))
    assert jaxmp.load_tokenizer(adapter).encode("ab") == [97, 98]
    moved = base.rename(tmp_path / "moved")
    assert run(f"generate {adapter} --prompt ab") == 2
    assert "holds only an adapter, and its base" in capsys.readouterr().err
    assert run(f"export {adapter} {tmp_path}/merged --base {moved}") == 0
    assert jaxmp.load_tokenizer(tmp_path / "merged").encode("ab") == [97, 98]
    assert run(f"generate {adapter} --prompt ab --max-tokens 4 --base {moved}") == 0


def test_a_step_starts_from_the_adapter_or_from_the_merge():
    pretrained, model = (
        x(ADAPTERS / "layers") for x in (jaxmp.open_pretrained, jaxmp.load_pretrained)
    )
    assert_close(pretrained.weights_for(model), weights_of(model), 0)
    merged = pretrained.checked(model.config).weights()  # This is what --init-from reads.
    assert_close(merged, weights_of(peft.merge(model)), 1e-6)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("default", {"peft_type": "PREFIX_TUNING"}, "peft_type = 'PREFIX_TUNING'"),
        ("default", {"task_type": "SEQ_CLS"}, "task_type = 'SEQ_CLS'"),
        ("default", {"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ("default", {"lora_bias": True}, "lora_bias = True"),
        ("default", {"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ("default", {"trainable_token_indices": [3]}, "trainable_token_indices"),
        ("default", {"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ("default", {"use_a_later_method": True}, "use_a_later_method"),
        ("default", {"r": "2"}, "r must be of the type int"),
        ("default", {"r": 0}, "r is 0"),
        ("default", {"r": 3}, r"q_proj has the tensors .*\(2, 16\).* call for .*\(3, 16\)"),
        ("default", {"use_dora": True}, "call for .*lora_magnitude_vector"),
        ("default", {"target_modules": [1]}, "each of target_modules must be of the type str"),
        ("default", {"target_modules": "("}, "regular expression in .* is not valid"),
        ("default", {"target_modules": "all-linear"}, "no tensors for .*down_proj"),
        ("default", {"base_model_name_or_path": None}, "does not name its base"),
        ("default", {"base_model_name_or_path": "gpt"}, "which its base, a GPT of 2 blocks"),
        ("saved-head", {"ensure_weight_tying": True}, "ensure_weight_tying"),
        ("prompt", {"num_transformer_submodules": 2}, "num_transformer_submodules"),
        ("prompt", {"num_virtual_tokens": 4}, r"reads only .*\(4, 16\)"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, case, changes, message):
    with pytest.raises(ValueError, match=message):
        jaxmp.open_pretrained(changed(tmp_path, case, **changes))


def test_tensors_outside_the_targets_are_left_out_as_in_peft(tmp_path):
    with pytest.warns(UserWarning, match="2 modules that are not among its targets"):
        [method] = jaxmp.open_pretrained(changed(tmp_path, layers_to_transform=[0])).methods
    assert method.targets == ("blocks.0.attention.query", "blocks.0.attention.value")


def test_a_pattern_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmp.utils.patterns._SECONDS", 0.2)
    with pytest.raises(ValueError, match=r"take more than 0\.2 s"):
        jaxmp.open_pretrained(changed(tmp_path, alpha_pattern={"((.*)*)*x": 1}))


def test_bad_files_are_named(tmp_path):
    folder = changed(tmp_path)
    file = folder / "adapter_model.safetensors"
    with pytest.raises(ValueError, match="cannot be its own base"):
        jaxmp.open_pretrained(folder, base=folder)
    save_file({name: x * np.nan for name, x in load_file(file).items()}, file)
    with pytest.raises(ValueError, match="holds nan"):
        jaxmp.load_pretrained(folder)
    file.rename(file.with_suffix(".bin"))
    with pytest.raises(FileNotFoundError, match="reads no pickle"):
        jaxmp.open_pretrained(folder)
    shutil.copytree("llamas/llama", folder, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="both a whole model and an adapter"):
        assert not jaxmp.load_pretrained(folder).methods
