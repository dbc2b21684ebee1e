import jax
import jax.numpy as jnp
import pytest

from jaxmp.engine.pipeline.stash import Stash
from jaxmp.engine.segments import Call, Part


def twice(w, x):
    rows = [x.reshape(-1, 64) for _ in range(2)]
    return sum(part @ w.T.astype(x.dtype) for part in rows)


@pytest.mark.parametrize("block", [twice, jax.jit(lambda w, x: x @ w.T.astype(x.dtype))])
def test_an_activation_is_stored_once_and_a_weight_never(block):
    name, x = ("w",), jnp.ones((2, 3, 64), jnp.bfloat16)
    part = Part(lambda params, x, *_: block(params[name], x), {})
    call = Call(part, ((name, name),), learned=(name,))
    ring = Stash([call], {name: jnp.ones((64, 64))}, [x], None).empty(slots=5)
    assert [buffer.shape for buffer in ring.values()] == [(5, x.size)]
