"""Saves and restores training states, and loads weights from runs and from Hugging Face."""
