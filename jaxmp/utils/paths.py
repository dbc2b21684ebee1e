"""Reads the paths that users give."""

import os
import re
from pathlib import Path

# A Path has merged the two slashes of a URL already.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def local_path[T: (Path, str)](path: T) -> T:
    """Expands a leading ~, and refuses a URL, which would become a local folder such as `gs:`.

    A shell does not expand the ~ in `--out=~/x`, and never sees one in a config file. The result
    never starts with ~, so that other code cannot expand it again.
    """
    text = os.path.expanduser(path)
    if url := _URL.match(text):
        fix = "Mount or copy its files, and give the path of that folder."
        if os.path.isdir(url[0]):
            fix += f" For the local folder of this name, give {os.path.abspath(text)}."
        shown = text if "://" in text else text.replace(":/", "://", 1)
        raise ValueError(f"{shown} is a URL, and only file system paths work. {fix}")
    if text.startswith("~"):
        if not os.path.lexists(first := Path(text).parts[0]):
            raise ValueError(
                f"{path} starts with {first}, which is no user's home. For your own, write ~/ "
                "with the slash."
            )
        text = os.path.abspath(text)
    return type(path)(text)
