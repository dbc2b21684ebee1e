"""A run's settings: their schema, presets and YAML files, and the step that they describe."""
