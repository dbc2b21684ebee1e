"""Reads the collectives of a compiled GPU program. Its text is in launch order."""

import dataclasses
import math
import re

import numpy as np

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*)")
_KINDS = ("all-reduce", "reduce-scatter", "all-gather", "all-to-all", "collective-permute")
_MATMULS = ("__cublas", "__cudnn", "__triton_gemm", "__triton_nested_gemm")


@dataclasses.dataclass
class Collective:
    kind: str
    axes: tuple
    dtypes: set
    bytes: int
    """Of the larger side: a gather's result, or any other's operand."""
    computation: str
    loop_trips: int | None
    """Of the loop that it stands in."""
    matmuls: int = 0
    """Matmuls and attention kernels that are launched between its start and its end."""


def computations(text):
    """For each computation, its instructions as (name, type, operation, the rest)."""
    found = {}
    for line in text.splitlines():
        if header := re.match(r"(?:ENTRY )?%(\S+) \(", line):
            current = found["entry" if line.startswith("ENTRY") else header[1]] = []
        elif match := _INSTRUCTION.match(line):
            current.append(match.groups())
    return found


def collectives(text, mesh):
    program = computations(text)
    return list(_walk(program, "entry", None, mesh))


def overlapped_share(found):
    """The fraction of these collectives' bytes that are in flight during some matmul."""
    return round(sum(c.bytes for c in found if c.matmuls) / sum(c.bytes for c in found), 3)


def arrays(kind):
    """The dtype and the bytes of each array in an instruction's type."""
    return [
        (f"{name}{bits}", math.prod(int(n) for n in shape.split(",") if n) * int(bits or 8) // 8)
        for name, bits, shape in re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", kind)
    ]


def _walk(program, computation, trips, mesh):
    types = {name: kind for name, kind, _, _ in program[computation]}
    open_ones = {}
    for name, _, operation, rest in program[computation]:
        operands = re.findall(r"%([\w.-]+)", rest.partition(")")[0])
        if operation == "while":
            count = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)[1])
            yield from _walk(program, re.search(r"body=%([\w.-]+)", rest)[1], count, mesh)
        elif operation == "conditional":
            branches = re.search(r"branch_computations=\{(.*?)\}", rest)[1]
            for branch in re.findall(r"%([\w.-]+)", branches):
                yield from _walk(program, branch, trips, mesh)
        elif operation == "async-start":
            inner = re.search(r"calls=%([\w.-]+)", rest)[1]
            for one in _walk(program, inner, trips, mesh):
                open_ones[name] = dataclasses.replace(one, computation=computation)
        elif operation.removesuffix("-start") in _KINDS:
            axes = _axes(rest, mesh)
            sent = [x for operand in operands for x in arrays(types[operand])]
            size = sum(size for _, size in sent)
            if operation.startswith("all-gather"):
                size *= math.prod(mesh.shape[axis] for axis in axes)
            dtypes = {dtype for dtype, _ in sent}
            one = Collective(
                operation.removesuffix("-start"), axes, dtypes, size, computation, trips
            )
            if operation in _KINDS or '"is_sync":true' in rest:
                yield one
            else:
                open_ones[name] = one
        elif operation.endswith("-done") and operands[0] in open_ones:
            yield open_ones.pop(operands[0])
        elif any(mark in rest for mark in _MATMULS):
            for one in open_ones.values():
                one.matmuls += 1
    assert not open_ones, f"{list(open_ones)} never end"


def _axes(rest, mesh):
    if named := re.search(r"replica_groups=mesh\[.*?\] \{(.*?)\}", rest):
        return tuple(a for a in mesh.axis_names if f"'{a}'" in named[1] and mesh.shape[a] > 1)
    group = re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}", rest)[1]
    places = np.unravel_index([int(n) for n in group.split(",")], mesh.devices.shape)
    return tuple(axis for axis, at in zip(mesh.axis_names, places, strict=True) if len(set(at)) > 1)
