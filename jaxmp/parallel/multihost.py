"""Lets a job's processes compare errors and settings, so that none hangs waiting for another."""

import zlib
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_MAX_REPORT_BYTES = 1024


def first_report(report: str | None) -> str | None:
    """Waits for all processes, and returns the report of the first that has one."""
    if jax.process_count() == 1:
        return report
    text = (report or "").encode()[:_MAX_REPORT_BYTES].ljust(_MAX_REPORT_BYTES, b"\0")
    everyone = multihost_utils.process_allgather(np.frombuffer(text, np.uint8))
    reports = (row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in everyone)
    return next(filter(None, reports), None)


def is_primary() -> bool:
    """Returns whether this is the process that writes the logs."""
    return jax.process_index() == 0


def require_agreement(facts: Mapping[str, Any], fix: str) -> None:
    """Waits for all processes, and raises if their `facts` differ, as their programs then would."""
    for (name, value), others in zip(facts.items(), _differing(facts.values()), strict=True):
        if others:
            raise ValueError(
                f"The processes differ in {name}: process {jax.process_index()} has {value}, and "
                f"process {others[0]} does not. {fix}"
            )


def processes_that_differ(value: Any) -> list[int]:
    """Waits for all processes, and returns those whose `value` is not this one's."""
    return _differing([value])[0]


def _differing(values: Collection[Any]) -> list[list[int]]:
    if jax.process_count() == 1:
        return [[] for _ in values]
    hashes = np.array([zlib.crc32(ascii(value).encode()) for value in values], np.uint32)
    everyone = multihost_utils.process_allgather(hashes)
    return [np.flatnonzero(x != x[jax.process_index()]).tolist() for x in everyone.T]
