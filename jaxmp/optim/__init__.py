"""AdamW, master weights, ZeRO, clipping and loss scaling for any pytree. Start with `base.py`."""
