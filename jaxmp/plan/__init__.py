"""Estimates a run's memory and traffic from its traced step, without allocating or compiling."""
