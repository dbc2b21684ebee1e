"""`torch.optim.Muon`, with fused AdamW for the rest: the peer that muon_step.py runs.

It takes a folder with the shapes and a gradient, waits for the end of its input, leaves its update
of that gradient there, and prints JSON.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from torch_adam import measure, random_parameters


@torch.no_grad()
def step_times(shapes, dtype):
    matrices = random_parameters([shape[::-1] for shape in shapes["matrices"]], dtype)
    others = random_parameters(shapes["others"], dtype)
    copies = [x.bfloat16() for x in matrices + others] if dtype == torch.float32 else []
    muon = torch.optim.Muon(matrices, 1e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adam = torch.optim.AdamW(others, 1e-3, weight_decay=0.1, fused=True)

    def step():
        muon.step()
        adam.step()
        if copies:
            torch._foreach_copy_(copies, matrices + others)

    return measure(step)


def main(folder):
    shapes = json.loads((folder / "shapes.json").read_text())
    sys.stdin.read()
    gradient = torch.from_numpy(np.load(folder / "gradient.npy")).cuda()
    weight = torch.zeros_like(gradient, requires_grad=True)
    weight.grad = gradient
    torch.optim.Muon([weight], 1.0, weight_decay=0.0).step()
    np.save(folder / "update.npy", weight.detach().cpu().numpy())
    results = {
        "torch.optim.Muon on fp32 masters": step_times(shapes, torch.float32),
        "torch.optim.Muon on bf16 weights, with no masters": step_times(shapes, torch.bfloat16),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
