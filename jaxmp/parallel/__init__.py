"""Gradient accumulation and reduction, and the collectives that layers and processes need."""
