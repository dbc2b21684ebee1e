"""Lays out the tokenizer folders whose answers make_tokenizers.py and make_chats.py stored."""

import json
import shutil

from helpers import PEERS

VOCABULARIES = PEERS / "tokenizers"
_TABLE = json.loads((VOCABULARIES / "cases.json").read_text("utf-8"))
TEXTS, CASES = _TABLE["texts"], _TABLE["cases"]
CHATS = json.loads((VOCABULARIES / "chats.json").read_text("utf-8"))


def lay_out(folder, case, files=None, **settings):
    """Writes the folder of a case, with other `files` and with more `settings`."""
    case = CASES[case] if isinstance(case, str) else case
    folder.mkdir(exist_ok=True)
    for name, source in case["copies"].items():
        shutil.copy(VOCABULARIES / source, folder / name)
    files = case["files"] | (files or {})
    files["tokenizer_config.json"] = files["tokenizer_config.json"] | settings
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, "utf-8")
    return folder


def ids_of(case):
    return [list(map(int, row.split())) for row in CASES[case]["ids"]]
