"""Parameter groups, which give some parameters their own learning rate or weight decay."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import optax

from jaxmp.optim.hyperparams import check_mask, check_rate, read_mask
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree


@dataclasses.dataclass(frozen=True)
class ParamGroup:
    """Gives some parameters their own learning rate or weight decay, in `adamw(groups=[...])`.

    `mask` is True for the group's parameters. It is a tree of booleans, a prefix of one, or a
    function of the parameters that returns one. Groups must not overlap. `learning_rate` and
    `weight_decay` are numbers or schedules, and None keeps the optimizer's.
    """

    mask: Any
    learning_rate: optax.ScalarOrSchedule | None = None
    weight_decay: optax.ScalarOrSchedule | None = None

    def __post_init__(self) -> None:
        check_mask(self.mask, "A group's mask")


def with_default_group(groups: Sequence[ParamGroup]) -> list[ParamGroup]:
    """Checks `groups`, and puts first the group of the parameters that none of them selects."""
    if not isinstance(groups, Sequence) or not all(isinstance(g, ParamGroup) for g in groups):
        raise TypeError(f"groups must be a list of jaxmp.ParamGroup, not {groups!r}.")
    for group in groups:
        for name in ("learning_rate", "weight_decay"):
            if (setting := getattr(group, name)) is not None:
                check_rate(name, setting)
    return [ParamGroup(False), *groups]


def group_of(groups: list[ParamGroup], tree: PyTree, paths: list[KeyPath]) -> dict[KeyPath, int]:
    """Returns each path's index in `groups`, which start with the default group."""
    found = dict.fromkeys(paths, 0)
    for number, group in enumerate(groups[1:], 1):
        for path, selected in read_mask(group.mask, tree, paths, "A group's mask").items():
            if selected and found[path]:
                raise ValueError(
                    f"The parameter {trees.name(path)} is in groups[{found[path] - 1}] and "
                    f"groups[{number - 1}]. Make their masks disjoint."
                )
            if selected:
                found[path] = number
    return found
