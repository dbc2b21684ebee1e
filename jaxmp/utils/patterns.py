"""Matches the regular expressions of an untrusted file within a time limit.

A short pattern can take years to fail, and Python's `re` has no limit. So this file runs itself as
another process, which can be stopped. It imports only the standard library.
"""

import json
import re
import subprocess
import sys
from collections.abc import Sequence

_SECONDS = 5


def full_matches(patterns: Sequence[str], names: Sequence[str], where: str) -> dict[str, set[str]]:
    """Returns the `names` that each pattern matches in full. Errors call the file `where`."""
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", __file__],
            input=json.dumps([patterns, names]),
            capture_output=True,
            text=True,
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(
            f"The regular expressions in {where} take more than {_SECONDS} s to match. Use simpler "
            "ones, or list the names."
        ) from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"A regular expression in {where} is not valid ({cause}). Fix it.")
    return {pattern: set(found) for pattern, found in json.loads(done.stdout).items()}


if __name__ == "__main__":
    patterns, names = json.load(sys.stdin)
    json.dump({x: list(filter(re.compile(x).fullmatch, names)) for x in patterns}, sys.stdout)
