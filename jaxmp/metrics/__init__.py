"""Where a run's metrics go: a JSONL file, the console, TensorBoard, plots and profiles."""
