"""Adam, master weights, state sharding, clipping and loss scaling, for any pytree."""
