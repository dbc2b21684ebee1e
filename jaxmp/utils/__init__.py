"""Holds the plumbing that knows nothing about training: pytrees, files, the hub and messages."""
