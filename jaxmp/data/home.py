from jaxmp.paths import local_path as expand_home

__all__ = ["expand_home"]
