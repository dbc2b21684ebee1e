"""AdamW and Muon with master weights, ZeRO, clipping and loss scaling. Start with `base.py`."""
