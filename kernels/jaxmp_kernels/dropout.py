"""Holds the hash that decides which elements dropout keeps, for XLA and for kernels alike.

It is three multiplications and two xor-shifts with MurmurHash3's constants, on a row's two seeds
and an element's index. That is far cheaper than JAX's generator, so a backward pass computes the
mask again instead of storing it. Stored runs resume with these masks, so the hash must not change.
"""

import jax
import numpy as np


def is_kept(rate: float, first: jax.Array, second: jax.Array, index: jax.Array) -> jax.Array:
    """Returns where dropout keeps an element, given uint32 arrays that broadcast to its shape."""
    bits = index * np.uint32(0x9E3779B9) + first
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B) + second
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits >= np.uint32(rate * 2**32)
