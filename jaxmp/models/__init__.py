"""Models, thin over `jaxmp.nn`."""

from jaxmp.models.gpt import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig"]
