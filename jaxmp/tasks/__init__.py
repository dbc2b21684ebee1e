"""A task says what a run learns. `task.py` has the interface, and `registry.py` picks one."""
