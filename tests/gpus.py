"""Provides stand-in GPUs, so that a machine without one can trace and lower programs for them.

Mosaic GPU and JAX's cuDNN call read the same stand-in, so their own checks of the architecture and
of shared memory apply.
"""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractDevice

from jaxmp.mesh import abstract_mesh

# From the table of technical specifications in NVIDIA's CUDA programming guide.
GPUS = {
    "8.0": ("NVIDIA A100", 163, 108),
    "8.9": ("NVIDIA GeForce RTX 4090", 99, 128),
    "9.0": ("NVIDIA H100", 227, 132),
    "10.0": ("NVIDIA B200", 227, 148),
    "12.0": ("NVIDIA GeForce RTX 5090", 99, 170),
}
LAYER_KERNELS = {"norm", "norm_backward", "activation", "activation_backward", "cross_entropy"}


@contextlib.contextmanager
def attached(capability):
    """Within this context the process's first device is that GPU."""
    kind, kib, cores = GPUS[capability]
    gpu = SimpleNamespace(
        platform="gpu",
        device_kind=kind,
        compute_capability=capability,
        shared_memory_per_block_optin=kib * 1024,
        core_count=cores,
        client=SimpleNamespace(platform_version="cuda 13000"),
    )
    with (
        mock.patch.object(jax, "local_devices", return_value=[gpu]),
        mock.patch("jax.extend.backend.get_default_device", return_value=gpu),
        mock.patch.object(cudnn, "check_cudnn_version", return_value=91200),
        # cuDNN's call asks for real devices to be partitioned over, and needs none in a shard_map.
        mock.patch("jax._src.dispatch.jaxpr_has_prim_requiring_devices", return_value=False),
        mock.patch.object(
            cudnn, "check_compute_capability", lambda x: float(capability) >= float(x)
        ),
        _GPU(capability),  # No trace for one GPU may be reused for another.
    ):
        yield


def mesh_of(capability, *sizes):
    kind, _, cores = GPUS[capability]
    return abstract_mesh(*sizes).update(abstract_device=AbstractDevice(kind, cores, "gpu"))


def kernels_in(traced):
    """Returns the names of the kernels in the program that `traced` lowers to for CUDA."""
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    attention = {"cudnn"} if "__cudnn$fmha" in text else set()
    return set(re.findall(r"jaxmp_(\w+?)_mosaic_gpu", text)) | attention


_GPU = jax.make_user_context(None)
