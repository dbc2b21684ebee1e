"""Builds the model families from the layers of `jaxmp.nn`. `families.py` says how to add one."""

from jaxmp.models.bert import BERT, BERTConfig
from jaxmp.models.gpt import GPT, GPTConfig
from jaxmp.models.llama import Llama, LlamaConfig
from jaxmp.models.t5 import T5, T5Config

__all__ = ["BERT", "GPT", "T5", "BERTConfig", "GPTConfig", "Llama", "LlamaConfig", "T5Config"]
