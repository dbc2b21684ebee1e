"""Reads the chat template that `--chat-template` names."""

from pathlib import Path
from typing import Any

from jaxmp.data.text import read_text
from jaxmp.data.tokenizer.settings import CONFIG_FILE, LONGEST_TEMPLATE, read_chat_templates
from jaxmp.utils import hub, json_text
from jaxmp.utils.paths import local_path

BUILT_IN = {
    "chatml": """\
{% for message in messages %}
  {% if message.tool_calls or message.content is not string %}
    {{ raise_exception("it takes only messages of text, and no tool calls") }}
  {% endif %}
  {{- "<|im_start|>" ~ message.role ~ "\\n" ~ message.content ~ "<|im_end|>" }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
}
NONE = "none"
"""This name stands for no template, with which pairs train as plain text."""
CHOICES = f"a .jinja file, a model or a run that has one, or {', '.join(BUILT_IN)}"


def read_template(name: str) -> Any:
    """Returns the "chat_template" setting that a built-in name, a path or a hub name stands for.

    No vocabulary is read, so the template of a tokenizer that jaxmp refuses can serve too.
    """
    path = local_path(Path(name))
    found: Any
    if name.lower() == NONE and not path.is_file():
        return None
    if name.lower() in BUILT_IN and not path.is_file():
        return BUILT_IN[name.lower()]
    if path.is_file() and path.suffix.lower() != ".json":
        found = read_text(path, LONGEST_TEMPLATE)
    elif path.is_file():
        found = json_text.read_object(path).get("chat_template")
    elif not path.exists() and path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".json"):
        raise FileNotFoundError(f"There is no file {name}. Give --chat-template {CHOICES}.")
    else:
        is_run = (path / "run.json").is_file() and (path / "tokenizer").is_dir()
        try:
            repository = hub.Repository(path / "tokenizer" if is_run else name)
            config = (repository.settings(CONFIG_FILE) or {}) | read_chat_templates(repository)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"--chat-template takes {CHOICES}. {error}") from None
        found = config.get("chat_template")
    if not found:
        raise ValueError(f"No chat template is found in {name}. Give --chat-template {CHOICES}.")
    return found
