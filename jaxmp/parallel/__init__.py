"""Collectives, and the accumulation and reduction of gradients."""
