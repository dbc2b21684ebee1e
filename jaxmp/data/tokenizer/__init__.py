"""Tokenizers: raw bytes, and Hugging Face's, read so that they give AutoTokenizer's ids."""

from jaxmp.data.tokenizer.base import BYTES, ByteTokenizer, NoTokenizerError, Tokenizer

__all__ = ["BYTES", "ByteTokenizer", "NoTokenizerError", "Tokenizer"]
