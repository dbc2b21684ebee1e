"""What takes the place of a reader's files, hub models and GPUs. See docs/development.md."""

import gzip
import json
import math
import re

import jaxmp
from helpers import PEERS
from jaxmp.checkpoint import run_record
from tiny_models import CONFIGS, make_model

HUB = {"openai-community/gpt2": "gpt", "google-t5/t5-small": "t5"}
HUB |= {"HuggingFaceTB/SmolLM2-135M-Instruct": "llama", "meta-llama/Llama-3.1-8B": "llama"}
HUB |= {"sentence-transformers/all-MiniLM-L6-v2": "bert"}
_TEXT = (PEERS.parent / "text.txt").read_text() * 40
_STEPS, _DEVICES = 10, 8


def write_sample_files(folder):
    records = "".join(json.dumps({"text": line}) + "\n" for line in _TEXT.splitlines())
    pairs = [{"input": word, "output": word[::-1]} for word in _TEXT.split()[:200]]
    chats = [
        [{"role": "user", "content": x["input"]}, {"role": "assistant", "content": x["output"]}]
        for x in pairs
    ]
    labelled = "text,label\n" + "red,colour\ntwo,number\n" * 10
    files = {
        **dict.fromkeys(("train.csv", "dev.csv", "test.csv"), labelled.encode()),
        "new.csv": b"text\nblue\n",
        "chats.jsonl": "".join(json.dumps({"messages": chat}) + "\n" for chat in chats).encode(),
        "books/one.txt": _TEXT.title().encode(),
        "notes.txt": _TEXT.upper().encode(),
        "web.jsonl.gz": gzip.compress(records.encode()),
        "pairs.jsonl": "".join(json.dumps(pair) + "\n" for pair in pairs).encode(),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def hub_model(name, folder):
    """The folder of a one-layer model of the family that `name` has on the hub."""
    assert name in HUB, f"{name} has no stand-in. Add it to HUB, or name one of {list(HUB)}."
    family = HUB[name]
    if not (folder / family).exists():
        tokenizer = jaxmp.load_tokenizer(PEERS / "tokenizer").fit(CONFIGS[family].architecture)
        tokenizer = tokenizer.with_chat_template("chatml") if family == "llama" else tokenizer
        model = make_model(family=family, vocab_size=tokenizer.size, sequence_length=1024)
        jaxmp.save_pretrained(model, folder / family, tokenizer=tokenizer)
    return folder / family


def first_mesh_alone(block):
    """A ranking traces each row for seconds, so only its table's first is planned again."""
    if not re.fullmatch(r"jaxmp plan .*--devices.*\n?", block.text) or block.output is None:
        return block
    lines = block.output.splitlines()
    header = next(n for n, line in enumerate(lines) if line.split()[:2] == ["data", "tensor"])
    axes = zip(lines[header].split()[:3], lines[header + 1].split(), strict=False)
    flags = "".join(f" --mesh.{axis} {size}" for axis, size in axes)
    if (stage := lines[header + 1].split()[3]) != "off":
        flags += f" --zero-stage {stage}"
    command = block.text.partition("#")[0].strip()
    return block._replace(text=command + flags, output="\n".join(lines[: header + 2]))


def tiny_flags(config, devices):
    """Appended to `jaxmp train`. Each axis that `config` has on `devices` stays in use."""
    mesh = config.mesh
    tensor = min(mesh.tensor, 2)
    data = min(mesh.data or devices // (mesh.tensor * mesh.pipeline), 2)
    pipeline = mesh.pipeline if data * tensor * mesh.pipeline <= _DEVICES else 2
    stored = run_record.resumed(config.out, config.branch_from)
    flags = {
        "steps": (stored.last_step if stored else 0) + _STEPS,
        "global-batch": 4,
        "sample-bytes": 0,
        "eval-batches": 1,
        "model.sequence-length": 64
        if config.model.family == "llama" or config.prompt_template
        else 16,
        # With one schedule, most runs have one program, which compiles once.
        "optimizer.learning-rate": 1e-3,
        "optimizer.warmup-steps": 1,
        "optimizer.decay-steps": 100,
        "mesh.data": data,
        "mesh.tensor": tensor,
        "mesh.pipeline": pipeline,
        "cpu-devices": _DEVICES,
        # A job of one process joins no other.
        "num-processes": 1,
        "process-id": 0,
    }
    if config.ramp_batches:
        flags |= {"ramp-batches": 4, "ramp-steps": 2}  # Another size would compile again.
    if config.micro_batch:
        flags["micro-batch"] = 1
    if config.model.family == "t5":
        flags["model.target-length"] = 8
    if config.peft and "ptuning" in config.peft:
        flags["ptuning.tokens"] = 2
    if config.init_from is None:
        flags |= {"model.hidden": 16, "model.heads": 2, "model.vocab-size": 384}
        if config.model.family == "llama":
            flags["model.kv-heads"] = 2
        if config.model.mlp_hidden:
            flags["model.mlp-hidden"] = 32
        if not mesh.stage_layers:
            halves = len(config.model.lengths)
            flags["model.layers"] = math.ceil(pipeline * mesh.virtual_stages / halves)
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]
