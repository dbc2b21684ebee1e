"""LoRA in transformers with peft: the peer that fine_tuning.py runs. Prints JSON.

The base is bf16, with SDPA, a padded vocabulary and a fused GELU. The adapters are fp32 under
autocast, as peft makes them, with fused AdamW.
"""

import json
import statistics
import sys
import time

import torch
import transformers

import peft
from turns import wait_for_turn

CALLS, VOCABULARY, PADDED = 10, 50257, 50304
MODULES = {"attention": ["attn.c_attn", "attn.c_proj"], "mlp": ["mlp.c_fc", "mlp.c_proj"]}


def make_model(layers, hidden, heads, length, rank, targets):
    config = transformers.GPT2Config(
        vocab_size=PADDED,
        n_positions=length,
        n_layer=layers,
        n_embd=hidden,
        n_head=heads,
        activation_function="gelu_pytorch_tanh",
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        use_cache=False,
    )
    with torch.device("cuda"):
        base = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    modules = [module for target in targets for module in MODULES[target]]
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=modules, fan_in_fan_out=True)
    return peft.get_peft_model(base, lora).train()


def measure(sizes, mode, *targets):
    layers, hidden, heads, length, batch, rank = json.loads(sizes)
    model = make_model(layers, hidden, heads, length, rank, targets)
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, weight_decay=0.01, fused=True)
    forward = torch.compile(model) if mode == "compiled" else model
    ids, losses = torch.randint(VOCABULARY, (batch, length), device="cuda"), []

    def repeat():
        start = time.perf_counter()
        for _ in range(CALLS):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(input_ids=ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            losses.append(loss.detach())
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / CALLS * 1e3

    repeat()
    torch.cuda.empty_cache()
    wait_for_turn()
    repeat()
    torch.cuda.reset_peak_memory_stats()  # The compiler's trials do not count.
    milliseconds = statistics.median(repeat() for _ in range(3))
    base = sum(x.numel() for x in model.parameters() if not x.requires_grad)
    return {
        "trained_parameters": sum(x.numel() for x in trained),
        "ms": round(milliseconds, 1),
        "tokens_per_second": round(batch * length / milliseconds * 1e3),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "bytes_outside_activations": round(torch.cuda.memory_allocated() / base, 3),
        "first_and_last_loss": [round(float(losses[n]), 3) for n in (0, -1)],
        "versions": {x.__name__: x.__version__ for x in (torch, transformers, peft)},
    }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
