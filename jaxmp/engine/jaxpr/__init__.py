"""Analyses of traced programs."""
