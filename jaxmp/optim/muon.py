"""Muon as an Optax transformation: its arguments, and which parameters it takes from Adam."""

import dataclasses
import math
import warnings
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike
from optax.contrib import MuonDimensionNumbers

from jaxmp.mesh import tracks_variance
from jaxmp.optim import newton_schulz
from jaxmp.optim.adam_optimizer import Adam, AdamOnShards, Hyperparams, Setting
from jaxmp.optim.base import Optimizer, Options
from jaxmp.optim.groups import ParamGroup, with_default_group
from jaxmp.optim.hyperparams import check_mask, check_number, check_rate, read_mask
from jaxmp.optim.layout import AxisNames, Layout, LeafLayout, as_axes
from jaxmp.optim.loss_scale import LossScaleOption, read_option
from jaxmp.optim.master import MasterMode
from jaxmp.optim.moment_storage import moment_dtype
from jaxmp.optim.muon_rule import Matrix, MuonOnShards, MuonScalars
from jaxmp.optim.newton_schulz import Coefficients, NewtonSchulz, Preconditioning
from jaxmp.optim.program import Rule
from jaxmp.utils import trees
from jaxmp.utils.ranges import NON_NEGATIVE, POSITIVE, RATE
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import AdamRule, AdamScalars, Implementation
from jaxmp_kernels.backend import check_implementation

_DIMENSIONS = "muon_weight_dimension_numbers"


def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Coefficients = newton_schulz.STANDARD,
    ns_steps: int = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: optax.ScalarOrSchedule = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: ArrayLike | None = None,
    ns_dtype: DTypeLike | None = None,
    nu_dtype: DTypeLike | None = None,
    decoupled: bool = True,
    bias_correction: bool = True,
    groups: Sequence[ParamGroup] = (),
    master: MasterMode = "auto",
    shard_axis: AxisNames = None,
    param_specs: PyTree = None,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    loss_scale: LossScaleOption = None,
    check_params: bool = False,
    implementation: Implementation = None,
) -> Optimizer:
    """Returns an optimizer that steps matrices with Muon, and the other parameters with AdamW.

    Both share one gradient norm, one loss scale and one decision to skip a step. For a matrix
    with the fp32 master weight `w` and the unscaled, clipped gradient `g`, a step is, but for
    Adam's bias correction (Jordan et al., 2024):

        mu = beta * mu + (1 - beta) * g
        w -= learning_rate * (scale * orthogonalize(beta * mu + (1 - beta) * g) + weight_decay * w)

    The state is sharded as that of `adamw` is. Each matrix is orthogonalized on one device.

    >>> import jax.numpy as jnp
    >>> tx, params = muon(0.1), {"w": jnp.zeros((2, 2)), "b": jnp.zeros(2)}
    >>> grads = {"w": jnp.array([[9.0, 0.0], [0.0, 1.0]]), "b": jnp.ones(2)}
    >>> params, state = tx.step(grads, tx.init(params), params)
    >>> print(params["w"].diagonal().round(2), state.nu["w"])
    [-0.07 -0.08] None

    Args:
        learning_rate, ns_coeffs, ns_steps, beta, eps, weight_decay, weight_decay_mask, nesterov,
            adaptive, preconditioning, adam_b1, adam_b2, adam_eps_root, adam_weight_decay,
            adam_learning_rate, consistent_rms: These mean what they do in `optax.contrib.muon`.
            With `consistent_rms=0.2`, a rate and a weight decay that suit AdamW suit Muon too.
        muon_weight_dimension_numbers: This is a tree of `optax.contrib.MuonDimensionNumbers`, with
            None for Adam's parameters, a prefix of one, or a function that returns one. By default
            Muon takes every matrix. If the tree has "blocks" at its top, as a `StagedModel` does,
            it takes only those of the blocks, and leaves embeddings and heads to Adam.
        ns_dtype: The matmuls that orthogonalize take this dtype. By default it is float16 on a
            GPU, which has the bits of the TF32 that Optax gets there. It is float32 on a CPU,
            and if `jax.default_matmul_precision` is set.
        mu_dtype, nu_dtype, decoupled, bias_correction, groups, master, shard_axis, param_specs,
            clip_norm, skip_nonfinite, loss_scale, check_params: These mean what they do in `adamw`.
        implementation: This chooses the kernel for Adam's parameters, as in `adamw`.

    Returns:
        An Optax transformation with `init`, `update` and `step`. Its state is an `AdamState`, in
        which `nu` is None for Muon's matrices.
    """
    adam_learning_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    check_rate("learning_rate", learning_rate)
    check_rate("weight_decay", weight_decay)
    check_rate("adam_learning_rate", adam_learning_rate)
    check_rate("adam_weight_decay", adam_weight_decay)
    for name, value in (("beta", beta), ("adam_b1", adam_b1), ("adam_b2", adam_b2)):
        check_number(name, value, RATE)
    check_number("eps", eps, NON_NEGATIVE)
    check_number("adam_eps_root", adam_eps_root, NON_NEGATIVE)
    if consistent_rms is not None:
        check_number("consistent_rms", consistent_rms, POSITIVE)
    decay_mask = True if weight_decay_mask is None else weight_decay_mask
    check_mask(decay_mask, "weight_decay_mask")
    check_implementation(implementation)
    scale = read_option(loss_scale)
    adam = Hyperparams(adam_learning_rate, adam_weight_decay, adam_b1, adam_b2, eps, adam_eps_root)
    return _Muon(
        Options(master, shard_axis, param_specs, clip_norm, skip_nonfinite, scale, check_params),
        rule=AdamRule(nesterov, decoupled),
        hyperparams=adam,
        bias_correction=bias_correction,
        moment_dtypes=(moment_dtype(mu_dtype, "mu_dtype"), moment_dtype(nu_dtype, "nu_dtype")),
        groups=with_default_group(groups),
        decay_mask=True,  # As in Optax, the mask applies to Muon's matrices alone.
        implementation=implementation,
        for_matrices=adam._replace(learning_rate=learning_rate, weight_decay=weight_decay, b1=beta),
        matrix_decay_mask=decay_mask,
        iteration=newton_schulz.read_arguments(
            ns_coeffs, ns_steps, preconditioning, adaptive, ns_dtype
        ),
        ns_steps=ns_steps,
        dimensions=muon_weight_dimension_numbers,
        consistent_rms=consistent_rms,
    ).as_optax()


@dataclasses.dataclass(eq=False)
class _Muon(Adam):
    for_matrices: Hyperparams
    matrix_decay_mask: Any
    iteration: NewtonSchulz
    ns_steps: ArrayLike
    dimensions: Any
    consistent_rms: ArrayLike | None

    def _choose_settings(
        self,
        tree: PyTree,
        params: dict[KeyPath, Any],
        stacked: Container[KeyPath],
        layout: Layout | None = None,
    ) -> dict[KeyPath, Setting]:
        settings = super()._choose_settings(tree, params, stacked, layout)
        dimensions = _read_dimensions(self.dimensions, tree, params)
        decays = read_mask(self.matrix_decay_mask, tree, list(dimensions), "weight_decay_mask")
        layouts = dict(zip(params, layout.leaves, strict=True)) if layout else {}
        for path, numbers in dimensions.items():
            shape = params[path].shape
            if layout:
                self._check_sharding_is_known(path, layouts[path], layout)
                shape = _outside_shard_map(shape, layouts[path], layout)
            matrix = _as_matrix(path, shape, numbers, is_stack=path in stacked)
            settings[path] = Setting(settings[path].group, decays[path], matrix)
        return settings

    def _check_sharding_is_known(self, path: KeyPath, leaf: LeafLayout, layout: Layout) -> None:
        mesh, named = layout.mesh, {axis for entry in leaf.state_dims for axis in entry}
        unknown = set(leaf.param_axes) - named
        if self.options.param_specs is None and mesh.manual_axes and not tracks_variance():
            unknown |= set(mesh.manual_axes) - set(as_axes(self.options.shard_axis))
        if not layout.mapped_axes:  # XLA partitions the matmuls over Auto axes, but not over these.
            unknown |= named & set(mesh.explicit_axes)
        if axes := sorted(axis for axis in unknown if mesh.shape[axis] > 1):
            raise ValueError(
                f"Muon needs the whole of {trees.name(path)}, and cannot tell how the mesh axes "
                f"{axes} shard it. Pass param_specs, with P() if no parameter is sharded."
            )

    def _hyperparams(self, setting: Setting) -> Hyperparams:
        return self.for_matrices if setting.matrix else self.hyperparams

    def _choose_rule(
        self, setting: Setting, adam: AdamOnShards, scalars: AdamScalars
    ) -> tuple[Rule, Any]:
        if not isinstance(matrix := setting.matrix, Matrix):
            return adam, scalars
        # This is computed outside the `shard_map`, where `padding.py` sees that shapes change it.
        scale: Any = math.sqrt(max(1, matrix.fan_out / matrix.fan_in))
        if self.consistent_rms is not None:
            scale = self.consistent_rms * math.sqrt(max(matrix.fan_in, matrix.fan_out))
        shared = (getattr(scalars, name) for name in MuonScalars._fields[2:])
        rule = MuonOnShards(matrix, self.iteration, adam.rule)
        return rule, MuonScalars(scale, self.ns_steps, *shared)


def _read_dimensions(
    option: Any, tree: PyTree, params: dict[KeyPath, Any]
) -> dict[KeyPath, MuonDimensionNumbers]:
    """Returns the dimension numbers of each parameter that Muon takes."""
    if option is None:
        in_blocks = [path for path in trees.by_path(tree) if path[:1] == ("blocks",)]
        paths = [path for path in in_blocks or params if path in params]
        if in_blocks and (stacked := [path for path in paths if params[path].ndim > 2]):
            warnings.warn(
                f"Muon leaves {trees.name(stacked[0])}, of shape {params[stacked[0]].shape}, to "
                "Adam, and takes only 2-D arrays. If the blocks are stacked for a scan, those are "
                f"their vectors. Say which are matrices with {_DIMENSIONS}.",
                stacklevel=2,
            )
        return {path: MuonDimensionNumbers() for path in paths if params[path].ndim == 2}
    found = trees.per_leaf(option, tree, params, _DIMENSIONS, MuonDimensionNumbers)
    for path, entry in found.items():
        if not isinstance(entry, MuonDimensionNumbers | None):
            raise TypeError(
                f"{_DIMENSIONS} is {entry!r} for {trees.name(path)}. Give "
                "optax.contrib.MuonDimensionNumbers() for Muon, or None for Adam."
            )
    return {path: entry for path, entry in found.items() if entry is not None}


def _outside_shard_map(shape: tuple[int, ...], leaf: LeafLayout, layout: Layout) -> tuple[int, ...]:
    """Returns the whole parameter's shape, of which the caller's `shard_map` may show a shard."""
    manual = set(layout.mesh.manual_axes) & set(leaf.param_axes)
    return tuple(
        length * math.prod(layout.mesh.shape[axis] for axis in entry if axis in manual)
        for length, entry in zip(shape, leaf.state_dims, strict=True)
    )


def _as_matrix(
    path: KeyPath, shape: tuple[int, ...], numbers: MuonDimensionNumbers, *, is_stack: bool
) -> Matrix:
    sides = [np.atleast_1d(dims).tolist() for dims in numbers]
    inputs, outputs = (tuple(dim + len(shape) * (dim < 0) for dim in side) for side in sides)
    used = [*inputs, *outputs]
    if not (inputs and outputs and len(set(used) & set(range(len(shape)))) == len(used)):
        raise ValueError(
            f"{_DIMENSIONS} gives {numbers} for {trees.name(path)}, of shape {shape}. Name "
            "different dimensions of it for the two sides, or give None to leave it to Adam."
        )
    fan_in, fan_out = (math.prod(shape[dim] for dim in side) for side in (inputs, outputs))
    return Matrix(inputs, outputs, fan_in, fan_out, is_stack)
