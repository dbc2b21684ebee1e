"""Logs a run to a JSONL file, the console and TensorBoard, and plots and profiles it."""
