"""Places a state that comes from the host, and refuses one that another training step laid out."""

from typing import Any

import jax
import numpy as np

from jaxmp.engine.state import State, shardings
from jaxmp.mesh import DATA
from jaxmp.optim.layout import named_sharding, sharded_over
from jaxmp.utils import trees


def placed(state: State, expected: State) -> State:
    """Returns `state` on the mesh. One that is there already is not even checked."""
    if named_sharding(state.step) or trees.by_path(state).keys() != trees.by_path(expected).keys():
        return state
    check_layout(state, expected)
    return jax.device_put(state, shardings(expected))


def check_layout(state: State, expected: State) -> None:
    """Raises if an array is padded, or a parameter is sharded, unlike that of `expected`."""
    given = trees.by_path(state)
    for path, like in trees.by_path(expected).items():
        if (x := given.get(path)) is None:
            continue
        may_move = path[0] == "optimizer" or named_sharding(x) is None
        is_placed = may_move or _is_data_shard(x) == _is_data_shard(like)
        if np.shape(x) != like.shape or not is_placed:
            raise ValueError(
                f"The state's {trees.name(path)} is {_describe(x)}, but this step needs it to be "
                f"{_describe(like)}. If a step with another zero_stage or mesh made the state, "
                "convert it with step.stack(other_step.unstack(state))."
            )


def _is_data_shard(x: Any) -> bool:
    sharding = named_sharding(x)
    if sharding is None or sharding.mesh.shape.get(DATA, 1) == 1:
        return False
    return sharded_over(jax.typeof(x), DATA)


def _describe(x: Any) -> str:
    return f"{list(np.shape(x))}, {'sharded' if _is_data_shard(x) else 'whole'} on the data ranks"
