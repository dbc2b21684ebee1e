"""The training step over the data, tensor and pipeline axes, for any Flax model."""
