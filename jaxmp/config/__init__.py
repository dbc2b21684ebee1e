"""Defines a run's settings, reads them from presets and YAML files, and builds the step."""
