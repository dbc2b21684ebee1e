"""Reads and writes the checkpoints of Hugging Face's transformers."""
