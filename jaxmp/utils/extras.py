"""Imports the optional dependencies, and says which extra installs one that is missing."""

import importlib
from types import ModuleType

_USES = {
    "hf": "Hugging Face models and tokenizers need",
    "plot": "`jaxmp plot` needs",
    "tensorboard": "--tensorboard needs",
    "wandb": "--wandb needs",
}


class MissingExtraError(ModuleNotFoundError):
    """An optional dependency is not installed."""


def require(package: str, extra: str = "hf", *, needed_by: str = "") -> ModuleType:
    """Imports `package`. `needed_by`, such as "zstd data needs", starts the error without it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{needed_by or _USES[extra]} {error.name}. Install jaxmp's {extra} extra: "
            f'pip install ".[{extra}]" in a clone.',
            name=error.name,
        ) from None
