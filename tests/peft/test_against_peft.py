"""The answers are those that peft gave for our exports: see fixtures/peers/make_adapters.py."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxmp
from helpers import PEERS, assert_close
from jaxmp import peft
from jaxmp.utils import trees
from tiny_models import flat, logits_of, mean_loss
from tuned_models import CASES, inputs, tuned


def answers(case):
    return np.load(PEERS / "adapters" / case / "answers.npz")


@pytest.mark.parametrize("case", CASES)
def test_the_export_is_the_one_to_which_peft_gave_our_logits_and_text(case, tmp_path):
    model, batch, known = tuned(case), inputs(case), answers(case)
    assert_close(logits_of(model, batch), known["logits"], 1e-5)
    if model.config.family != "bert":
        rows = zip(batch[model.INPUTS[0]], batch["attention_mask"], strict=True)
        found = jaxmp.generate(model, [ids[is_token] for ids, is_token in rows], max_tokens=12)
        assert found == [known[f"greedy{row}"].tolist() for row in range(3)]
    jaxmp.save_adapter(tuned(case), tmp_path)
    folders = tmp_path, PEERS / "adapters" / case
    ours, read = (json.loads((x / "adapter_config.json").read_text()) for x in folders)
    assert ours == read
    ours, read = (load_file(x / "adapter_model.safetensors") for x in folders)
    assert ours.keys() == read.keys()
    assert_close(ours, read, 1e-6)


@pytest.mark.parametrize("case", ["t5-lora", "t5-ia3", "bert-lora", "llama-lora", "llama-ia3"])
def test_gradients_reach_the_adapters_alone(case):
    model, batch = tuned(case), inputs(case)
    _, grads = jax.jit(jaxmp.value_and_grad(mean_loss))(model, batch)
    grads = trees.by_path(nnx.state(grads))
    assert grads.keys() == trees.by_path(nnx.state(model, nnx.Param)).keys()
    norm = np.linalg.norm(flat([x for path, x in grads.items() if "b" not in path]))
    assert_close(norm, answers(case)["gradient_norm"], 1e-5)


@pytest.mark.parametrize("case", ["gpt-lora", "gpt-ia3", "t5-lora", "bert-ia3", "llama-ia3"])
def test_merged_weights_give_the_same_logits(case, tmp_path):
    model, batch, known = tuned(case), inputs(case), answers(case)
    jaxmp.save_pretrained(model, tmp_path)
    plain = jaxmp.load_pretrained(tmp_path)
    assert_close(logits_of(plain, batch), known["logits"], 1e-5)
    merged, saved = (trees.by_path(nnx.state(x, nnx.Param)) for x in (peft.merge(model), plain))
    assert merged.keys() == saved.keys() == trees.by_path(nnx.state(model)).keys()
    assert_close(merged, saved, 1e-6)
    assert_close(logits_of(model, batch), known["logits"], 1e-5)


@pytest.mark.parametrize("case", ["gpt-ptuning", "t5-ptuning", "bert-ptuning", "gpt-lora"])
def test_the_loss_on_a_mesh_with_lengths_for_a_mask(case):
    batch = inputs(case)
    batch["attention_mask"] = batch["attention_mask"].sum(1)
    chosen = np.take_along_axis(
        jax.nn.log_softmax(answers(case)["logits"]), batch["targets"][..., None], -1
    )
    with jax.set_mesh(mesh := jaxmp.make_mesh(data=3, tensor=2)):
        base, method = CASES[case]
        model = peft.apply(jaxmp.load_pretrained(PEERS / base), method)
    with jax.set_mesh(None):
        values = nnx.state(tuned(case), nnx.Param)
    shardings = jax.tree.map(lambda x: x.sharding, nnx.state(model, nnx.Param))
    nnx.update(model, jax.device_put(values, shardings))
    with jax.set_mesh(mesh):
        loss = jax.jit(mean_loss)(model, jax.device_put(batch, jax.P("data")))
    assert_close(loss, -chosen[batch["mask"]].mean(), 1e-5)
