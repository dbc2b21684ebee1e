"""Finds the files of a Hugging Face model or tokenizer, in a local folder or on the hub."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxmp.utils import json_text
from jaxmp.utils.extras import require
from jaxmp.utils.paths import local_path

type Name = str | os.PathLike[str]

_COMMIT = re.compile("[0-9a-f]{40}")
_COMMITS: dict[tuple[str, ...], str] = {}
"""This process pins each repository to the commit of its first file, so versions never mix."""


class Repository:
    """Reads the folder `name` if it exists, or else the hub's `NAME` or `NAME@REVISION`."""

    def __init__(self, name: Name) -> None:
        self.name, path = os.fspath(name), local_path(Path(name))
        self._folder = path if self.name and path.is_dir() else None
        if path.is_file():
            raise ValueError(f"{path} is a file. Give the folder that holds it.")
        self._id, self._named_revision = split_revision(self.name)
        could_be_on_hub = self._id.count("/") <= 1 and self._id[:1].isalnum()
        if self._folder is None and not (isinstance(name, str) and could_be_on_hub):
            raise FileNotFoundError(f"There is no folder {self.name!r}. Check the path.")

    def find(self, file: str) -> Path | None:
        """Returns the path of `file`, downloaded if need be, or None if there is no such file.

        If the hub cannot say whether the file exists, it raises a FileNotFoundError.
        """
        if self._folder is not None:
            return self._folder / file if (self._folder / file).is_file() else None
        hub = require("huggingface_hub")
        if _COMMIT.fullmatch(self._revision):
            cached = hub.try_to_load_from_cache(self._id, file, revision=self._revision)
            if cached is not None:  # Anything but a path records that the commit lacks the file.
                return Path(cached) if isinstance(cached, str) else None
        with self._requesting(file):
            path = Path(hub.hf_hub_download(self._id, file, revision=self._revision))
            self._pin(path.parents[file.count("/")].name)
            return path
        return None

    def find_all(self, folder: str, *, beside: Path) -> list[Path]:
        """Returns the files of the subfolder `folder`. `beside` is a top-level file from `find`."""
        if self._folder is None and not require("huggingface_hub.constants").HF_HUB_OFFLINE:
            hub, entries = require("huggingface_hub"), []
            with self._requesting(folder):
                api = hub.HfApi()
                entries = list(api.list_repo_tree(self._id, folder, revision=self._revision))
            for entry in entries:
                self.find(entry.path)
        return sorted(beside.with_name(folder).glob("*"))

    @property
    def _key(self) -> tuple[str, ...]:
        constants = require("huggingface_hub.constants")
        return constants.ENDPOINT, constants.HF_HUB_CACHE, self.name

    @property
    def _revision(self) -> str:
        return _COMMITS.get(self._key) or self._named_revision or "main"

    def _pin(self, commit: str) -> None:
        if _COMMIT.fullmatch(commit):
            _COMMITS.setdefault(self._key, commit)

    @contextlib.contextmanager
    def _requesting(self, file: str) -> Iterator[None]:
        """Suppresses the error that says `file` does not exist, and explains any other."""
        errors = require("huggingface_hub.errors")
        is_offline = require("huggingface_hub.constants").HF_HUB_OFFLINE
        try:
            yield
        except Exception as error:  # The hub's HTTP client raises more than OSErrors.
            # huggingface_hub wraps any failure to reach the hub as a file that was not found.
            is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
            cause = (error.__cause__ or error) if is_wrapper else error
            response = getattr(cause, "response", None)
            status = None if response is None else response.status_code
            if isinstance(cause, errors.GatedRepoError):
                fix = "It is gated: accept its terms on its page, and set HF_TOKEN."
            elif isinstance(cause, errors.RevisionNotFoundError):
                fix = f"It has no revision {self._revision}. Name a branch, a tag or a commit."
            elif status in (401, 403) or isinstance(
                cause, errors.RepositoryNotFoundError | errors.HFValidationError
            ):
                fix = "Check the name; a private model needs HF_TOKEN."
            elif response is not None and status == 404:  # A mirror sends only the status.
                self._pin(response.headers.get("X-Repo-Commit", ""))
                return
            elif isinstance(error, errors.EntryNotFoundError) and (is_offline or not is_wrapper):
                return  # Offline, the cache is the whole repository.
            else:
                fix = (
                    "Check the name and the network, and try again. If all of the model is in the "
                    "cache, set HF_HUB_OFFLINE=1."
                )
            what = f"HTTP {status}" if status else f"{type(cause).__name__}: {cause}"
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the Hugging Face hub did not give its {file} "
                f"({what}). {fix}"
            ) from None

    def missing(self, what: str, fix: str) -> FileNotFoundError:
        """Returns the error to raise for a required file that `find` did not find."""
        if self._folder is not None:
            return FileNotFoundError(f"{self.name} has no {what}. {fix}")
        return FileNotFoundError(
            f"{self.name} is not a folder, and the Hugging Face hub gives no {what} by that name. "
            f"Check the name and the network. {fix}"
        )

    def settings(self, file: str) -> dict[str, Any] | None:
        """Returns the object in a JSON file, or None if there is no such file."""
        return None if (path := self.find(file)) is None else json_text.read_object(path)


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits a hub name such as `openai-community/gpt2@main` into repository and revision."""
    if local_path(Path(name)).exists():
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def absolute_name(name: Name) -> str:
    """Returns the absolute path if `name` is a folder, and otherwise `name` unchanged."""
    path = local_path(Path(name)).resolve()
    return str(path) if path.is_dir() else os.fspath(name)


@contextlib.contextmanager
def new_folder(path: Name) -> Iterator[Path]:
    """Yields a temporary folder, whose files move into the new or empty `path` on success."""
    path = local_path(Path(path)).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists and is not an empty folder. Use a new one.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as parent:
        (draft := Path(parent, "draft")).mkdir()
        yield draft
        path.mkdir(exist_ok=True)
        for file in draft.iterdir():
            shutil.move(file, path / file.name)
