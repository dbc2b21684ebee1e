"""Runs `jaxmp train`: the training loop, with its processes, run folder and signals."""
