"""Lists the model families.

To add an architecture, copy the folder `gpt/` and list its `FAMILY` below. Other code reads the
registry at call time, and asks a config for traits such as `architecture`, never for its name.
"""

from jaxmp.models import bert, gpt, llama, t5
from jaxmp.models.family import Family

FAMILIES: dict[str, Family] = {
    "gpt": gpt.FAMILY,
    "t5": t5.FAMILY,
    "bert": bert.FAMILY,
    "llama": llama.FAMILY,
}
DEFAULT_FAMILY = gpt.FAMILY


def family_names() -> str:
    """Returns the families' names for a message, as in "GPT, T5, BERT or Llama"."""
    *others, last = (family.config.display_name() for family in FAMILIES.values())
    return f"{', '.join(others)} or {last}"
