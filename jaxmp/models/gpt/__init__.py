from jaxmp.models.gpt.model import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig"]
