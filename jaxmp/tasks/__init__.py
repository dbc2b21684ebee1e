"""What a run learns: its records, objective, head and metrics."""
