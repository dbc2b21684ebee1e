"""Reads and writes the adapters of Hugging Face's peft."""
