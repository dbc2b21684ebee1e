import jax
import jax.numpy as jnp
import pytest

from jaxmp.engine.pipeline.stash import Stash
from jaxmp.engine.segments import Segment, SegmentFunction


def twice(w, x):
    views = [x.reshape(-1, 64) for _ in range(2)]
    return sum(view @ w.T.astype(x.dtype) for view in views)


@pytest.mark.parametrize("block", [twice, jax.jit(lambda w, x: x @ w.T.astype(x.dtype))])
def test_an_activation_is_stored_once_and_a_weight_never(block):
    name, x = ("w",), jnp.ones((2, 3, 64), jnp.bfloat16)
    function = SegmentFunction(lambda params, x, *_: block(params[name], x), {})
    segment = Segment(function, ((name, name),), trained=(name,))
    ring = Stash([segment], {name: jnp.ones((64, 64))}, [x], None).empty(slots=5)
    assert [buffer.shape for buffer in ring.values()] == [(5, x.size)]
