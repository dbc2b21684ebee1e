"""Analyses of jaxprs, which are the engine's closest ties to JAX's internals."""
