"""Microbatches add their gradients into one set of accumulators, by XLA's buffer assignment."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmp
from helpers import assert_same_bits
from jaxmp.models import Llama, LlamaConfig
from jaxmp.parallel import accumulation


def lowered_step(precision, grad_dtype, hidden, **options):
    """Returns a step whose weights outweigh its activations, and its accumulators' bytes."""
    config = LlamaConfig(layers=8, hidden=hidden, heads=4, sequence_length=8, vocab_size=128)
    policy = jaxmp.Policy.from_name(precision, grad_dtype=grad_dtype)
    step = jaxmp.make_train_step(
        lambda: Llama(config, policy=policy, rngs=nnx.Rngs(0)),
        jaxmp.adamw(1e-3, clip_norm=1.0),
        jaxmp.make_mesh(devices=jax.devices()[:1]),
        microbatches=4,
        **options,
    )
    state, ids = step.abstract_state(), jax.ShapeDtypeStruct((4, 8), jnp.int32)
    size = sum(x.size for x in jax.tree.leaves(state.params)) * policy.grad_dtype.itemsize
    return step.lower(state, {"ids": ids, "targets": ids}), size


def test_there_is_one_set_of_gradients():
    lowered, accumulators = lowered_step("fp32", "fp32", 128)
    # A GPU's scheduler minimizes memory too. The CPU's own would run many matmuls at once.
    program = lowered.compile({"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"})
    assert 1 <= program.memory_analysis().temp_size_in_bytes / accumulators < 1.5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("grad_dtype", "accumulate_dtype", "most"),
    [("fp32", None, 1.1), ("bf16", None, 1.1), ("fp32", "remainder", 1.4)],
)
def test_on_a_gpu_the_matmuls_add_to_the_accumulators(grad_dtype, accumulate_dtype, most):
    lowered, size = lowered_step("bf16-O2", grad_dtype, 2048, accumulate_dtype=accumulate_dtype)
    program = lowered.compile()
    assert 1 <= program.memory_analysis().temp_size_in_bytes / size < most
    if accumulate_dtype is None:  # Only then does cuBLAS write the 7 matrices of each block.
        shape = rf"{grad_dtype.replace('fp', 'f')}\[(2048|8192),(2048|8192)\]"
        assert len(re.findall(rf'= \({shape}.*"beta":1', program.as_text())) == 8 * 7


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_sum_has_no_cast_and_is_the_rounded_exact_sum(dtype):
    rng = np.random.default_rng(0)
    total, grad = (rng.normal(size=(2, 9999)) * 2.0 ** rng.integers(-9, 9, (2, 9999))).astype(dtype)

    def add(total, grad):
        return accumulation.add({("w",): total}, {("w",): grad}, {("w",): total.dtype})["w",]

    assert [x.primitive.name for x in jax.make_jaxpr(add)(total, grad).eqns] == ["add"]
    exact = total.astype(np.float64) + grad.astype(np.float64)
    assert_same_bits(jax.jit(add)(total, grad), exact.astype(dtype))
