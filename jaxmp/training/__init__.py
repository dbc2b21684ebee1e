"""The training step, and the run around it: config, loop, checkpoints and metrics."""
