"""The loop behind `jaxmp train`, with its processes, run folder and signals."""
