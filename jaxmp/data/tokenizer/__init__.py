"""A tokenizer is either raw bytes, or Hugging Face's, read so as to give AutoTokenizer's ids."""

from jaxmp.data.tokenizer.base import BYTES, ByteTokenizer, NoTokenizerError, Tokenizer

__all__ = ["BYTES", "ByteTokenizer", "NoTokenizerError", "Tokenizer"]
