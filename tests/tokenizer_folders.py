"""Lays out the tokenizer folders whose answers tests/fixtures/peers/make_tokenizers.py stored."""

import json
import shutil

from helpers import PEERS

VOCABULARIES = PEERS / "tokenizers"
_TABLE = json.loads((VOCABULARIES / "cases.json").read_text("utf-8"))
TEXTS, CASES = _TABLE["texts"], _TABLE["cases"]


def lay_out(folder, case, files=None, **settings):
    """Writes the folder of a case, with other `files` and with more `settings`."""
    folder.mkdir(exist_ok=True)
    for name, source in CASES[case]["copies"].items():
        shutil.copy(VOCABULARIES / source, folder / name)
    files = CASES[case]["files"] | (files or {})
    files["tokenizer_config.json"] = files["tokenizer_config.json"] | settings
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, "utf-8")
    return folder


def ids_of(case):
    return [list(map(int, row.split())) for row in CASES[case]["ids"]]
