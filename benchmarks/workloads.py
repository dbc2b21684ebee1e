"""The rows of train_step.py: each is a `jaxmp train` command, and the side that runs it."""

import contextlib
import fnmatch
import json
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from jaxmp.cli.settings import parse_train
from jaxmp.config.schema import TrainConfig

JAXMP, PLAIN = "jaxmp", "plain JAX + Optax"
TORCH, TRANSFORMERS, PEFT = "torch.compile", "transformers, compiled", "peft, compiled"
TORCHAO = "torchao, compiled"
PEERS = TORCH, TORCHAO, TRANSFORMERS, PEFT
ROUNDS = 4
"""A row's steps are timed in this many rounds, of which the first is a warm-up."""

_DOCUMENTS = "DOCUMENTS"
_DROPOUT = "--model.dropout 0.1 --model.attention-dropout 0.1"
_COMPACT = "--grad-dtype bf16 --optimizer.mu-dtype int8 --optimizer.nu-dtype int8"
_LONG = "--global-batch 2 --micro-batch 2 --model.sequence-length 8192"
_8_BLOCKS = "--model.layers 8 --model.vocab-size 32768 --zero-stage 1"
_FP8 = "--precision fp8"
_LORA = "--peft lora --lora.rank 16 --lora.alpha 32 --lora.targets query key value output"


class Work(NamedTuple):
    """Holds the flags that all sides train with, and further ways in which jaxmp runs them."""

    flags: str
    steps: int
    peers: tuple[str, ...] = ()
    variants: dict[str, str] = {}  # noqa: RUF012


def _llama_of_width(width):
    """Returns four blocks with llama-1b's proportions, and a head too small to matter."""
    sizes = f"--model.hidden {width} --model.mlp-hidden {4 * width} --model.vocab-size 256"
    heads = f"--model.heads {width // 64} --model.kv-heads {width // 256}"
    return Work(f"llama-1b --no-pack --model.layers 4 {sizes} {heads}", 96, (), {"FP8": _FP8})


WORK = {
    "gpt2-124m": Work(
        "gpt2-124m",
        48,
        (TORCH, PLAIN),
        {
            "no layer kernels": "--no-kernels",
            "dropout 0.1": "--model.dropout 0.1",
            "4 microbatches": "--micro-batch 8",
            "FP8": _FP8,
        },
    ),
    "gpt2-124m, both dropouts": Work(f"gpt2-124m {_DROPOUT}", 48, (TORCH,)),
    "llama-1b": Work("llama-1b --no-pack", 24, (TORCH,), {"packed": "--pack"}),
    "llama-1b, short documents": Work(f"llama-1b {_LONG} --data {_DOCUMENTS}", 24, (TORCH,)),
    "llama-8b, 8 blocks": Work(f"llama-8b {_8_BLOCKS} {_LONG} --no-pack", 16, (TORCH,)),
    "llama-1b, FP8": Work(f"llama-1b --no-pack {_FP8}", 24, (TORCHAO,)),
    "llama-8b, 8 blocks, FP8": Work(
        f"llama-8b {_8_BLOCKS} {_LONG} --no-pack {_FP8}", 16, (TORCHAO,)
    ),
    **{f"llama of width {n}": _llama_of_width(n) for n in (512, 768, 1024, 1536)},
    "bert-base, both dropouts": Work(f"bert-base {_DROPOUT}", 48, (TRANSFORMERS,)),
    "t5-220m": Work("t5-220m", 32, (TRANSFORMERS,)),
    "t5-220m, both dropouts": Work(f"t5-220m {_DROPOUT}", 32, (TRANSFORMERS,)),
    "llama-1b, LoRA on attention": Work(f"llama-1b --no-pack {_LORA}", 24, (PEFT,), {"FP8": _FP8}),
    "llama-1b, LoRA on attention and MLP": Work(
        f"llama-1b --no-pack {_LORA} gate up down", 16, (PEFT,)
    ),
    "gpt-1.3b": Work(
        "gpt-1.3b",
        24,
        (TORCH, PLAIN),
        {
            "bf16 gradients": "--grad-dtype bf16",
            "bf16 gradients, int8 moments": _COMPACT,
            "FP8": _FP8,
        },
    ),
    "bert-base": Work("bert-base", 48),
    "llama-1b, Muon": Work("llama-1b --no-pack --optimizer.name muon", 16),
    # These are here to test the planner's times, whose constants were chosen without them.
    "llama-1b, recomputed": Work("llama-1b --no-pack --model.checkpointing full", 16),
    "gpt2-124m, batch of 4": Work("gpt2-124m --global-batch 4", 96),
    "gpt2-124m, bf16-O1": Work("gpt2-124m --global-batch 16 --precision bf16-O1", 48),
    "gpt2-124m, fp32": Work("gpt2-124m --global-batch 4 --precision fp32", 24),
    "gpt-1.3b, LoRA on attention": Work(f"gpt-1.3b {_LORA}", 24, (PEFT,)),
    "gpt-1.3b, LoRA on attention and MLP": Work(f"gpt-1.3b {_LORA} up down", 24, (PEFT,)),
    "llama-8b": Work(
        f"llama-8b --global-batch 1 {_COMPACT} --memory-fraction 0.95", 12, (), {"FP8": _FP8}
    ),
    "llama-8b, 8 microbatches": Work(
        f"llama-8b --global-batch 8 {_COMPACT} --memory-fraction 0.97", 4, (), {"FP8": _FP8}
    ),
}
WHOLE_GPU = {"llama-8b", "llama-8b, 8 microbatches"}
"""The rows of this work leave no memory for a process that waits beside them."""
SLOW_TO_COMPILE = {f"gpt-1.3b: {TORCH}"}
"""These rows start first, so that the last turn does not wait for them."""


class Row(NamedTuple):
    work: str
    side: str
    flags: str


def _rows():
    for name, work in WORK.items():
        flags = f"{work.flags} --steps {work.steps} --val-fraction 0 --sample-bytes 0"
        for side in (*work.peers, JAXMP):
            yield f"{name}: {side}", Row(name, side, flags)
        for variant, more in work.variants.items():
            yield f"{name}: {JAXMP}, {variant}", Row(name, JAXMP, f"{flags} {more}")


ROWS = dict(_rows())


def matching(patterns):
    """Returns the names of the rows that match any of some shell patterns, such as "t5*"."""
    for pattern in patterns:
        if not fnmatch.filter(ROWS, pattern):
            raise SystemExit("\n  ".join([f"No row matches {pattern!r}. The rows are:", *ROWS]))
    return [name for name in ROWS if any(fnmatch.fnmatch(name, x) for x in patterns)]


def peer_of(name):
    """Returns the name of the PyTorch row that does the same work as a row, or None."""
    work = ROWS[name].work
    return next((f"{work}: {side}" for side in WORK[work].peers if side in PEERS), None)


def document_lengths(count):
    return np.random.default_rng(0).integers(100, 900, count, endpoint=True)


def _write_documents(path, count=1000):
    """Cuts Python source into documents of 100 to 900 bytes, which are as many tokens."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(map(Path.read_bytes, files)).decode("ascii", "ignore")
    ends = document_lengths(count).cumsum()
    documents = (text[start:end] for start, end in zip([0, *ends], ends, strict=False))
    path.write_text("".join(json.dumps({"text": x}) + "\n" for x in documents))


@contextlib.contextmanager
def configured(name, more_flags=""):
    """Yields a row's settings, whose folder and data last as long as the context."""
    flags = f"{ROWS[name].flags} {more_flags}".split()
    # A step takes as long on a random base as on a pretrained one, which the trainer would demand.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(TrainConfig, "_check_peft"):
        if _DOCUMENTS in flags:
            _write_documents(documents := Path(folder, "documents.jsonl"))
            flags[flags.index(_DOCUMENTS)] = str(documents)
        yield parse_train([*flags, "--out", str(Path(folder, "run"))])
