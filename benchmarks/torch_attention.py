"""PyTorch's side of attention.py. Arrays are (batch, sequence, heads, head size), as in jaxmp."""

import functools

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from torch_llama import document_mask


def random_arrays(case):
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in case.shapes()]


def prepared(case):
    """Returns a function from a query, key, value and gradient to the output and its gradients."""
    if case.packed:
        mask = document_mask(torch.from_numpy(case.segment_ids()).cuda())
        attend = functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)
    else:
        sdpa = functional.scaled_dot_product_attention
        attend = functools.partial(sdpa, is_causal=True, dropout_p=case.dropout)

    def both_passes(query, key, value, grad):
        qkv = [x.detach().requires_grad_() for x in (query, key, value)]
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            output = attend(*(x.transpose(1, 2) for x in qkv), enable_gqa=True).transpose(1, 2)
        return output.detach(), *torch.autograd.grad(output, qkv, grad)

    both_passes(*random_arrays(case))
    torch.cuda.empty_cache()
    return both_passes


def wait(_):
    torch.cuda.synchronize()


def difference(ours, theirs):
    """Returns the largest relative difference of some JAX arrays from as many tensors."""
    pairs = [(torch.from_dlpack(a).float(), b.float()) for a, b in zip(ours, theirs, strict=True)]
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()
