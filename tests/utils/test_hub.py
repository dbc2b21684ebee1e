"""The real client of the hub, against a server on loopback."""

import hashlib
import http.server
import json
import threading
import time
import types

import pytest
from huggingface_hub import constants

import jaxmp
from helpers import PEERS
from tiny_models import make_model

OLD, NEW = "a" * 40, "b" * 40
CASED = {
    "vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nA\n",
    "tokenizer_config.json": b'{"do_lower_case": false}',
    "config.json": (PEERS / "bert/config.json").read_bytes(),
    "model.safetensors": (PEERS / "bert/model.safetensors").read_bytes(),
}
UNCASED = CASED | {"tokenizer_config.json": b'{"do_lower_case": true}'}
NAME, CUT_SHORT, HANG_UP = "someone/tiny", "cut short", "hang up"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        _, _, _, _, revision, file = self.path.split("/", 5)
        commit = hub.branches.get(revision, revision)
        hub.branches["main"] = hub.next_main
        if self.path.startswith("/api/"):
            paths = [x for x in hub.commits[OLD] if "/" in x]
            listing = [{"type": "file", "path": x, "size": 1, "oid": x} for x in paths]
            return self.answer(200, {}, json.dumps(listing).encode())
        if (fault := hub.faults.get(file)) == HANG_UP:
            return None
        if isinstance(fault, int):
            return self.answer(fault, hub.error_headers)
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if (content := hub.commits[commit].get(file)) is None:
            marks = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return self.answer(404, {} if hub.is_mirror else marks)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        return self.answer(200, headers, content, 3 if fault == CUT_SHORT else None)

    def do_GET(self):
        self.do_HEAD()

    def answer(self, status, headers, content=b"", sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:sent])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = types.SimpleNamespace(
        commits={OLD: CASED, NEW: UNCASED},
        branches={"main": OLD, "lower": NEW},
        next_main=OLD,
        faults={},
        error_headers={},
        is_mirror=False,
    )
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # The client waits between its attempts.
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server.hub
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("file", "fault", "cause"),
    [
        ("tokenizer_config.json", 503, "HTTP 503"),
        ("tokenizer_config.json", CUT_SHORT, "RemoteProtocolError"),
        ("tokenizer.json", 500, "HTTP 500"),
        ("special_tokens_map.json", 429, "HTTP 429"),
        ("added_tokens.json", HANG_UP, "RemoteProtocolError"),
        ("chat_template.jinja", 403, "HTTP 403"),
        ("generation_config.json", 502, "HTTP 502"),
        ("model.safetensors", CUT_SHORT, "RemoteProtocolError"),
    ],
)
def test_a_failure_of_the_hub_is_not_taken_for_an_absent_file(hub, file, fault, cause):
    hub.faults[file] = fault
    is_of_model = file in ("generation_config.json", "model.safetensors")
    with pytest.raises(OSError, match=rf"did not give its {file} \({cause}"):
        (jaxmp.open_pretrained if is_of_model else jaxmp.load_tokenizer)(NAME)


def test_a_gated_model_is_explained(hub):
    hub.faults["config.json"], hub.error_headers = 403, {"X-Error-Code": "GatedRepo"}
    with pytest.raises(OSError, match="accept its terms"):
        jaxmp.open_pretrained(NAME)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_all_files_come_from_the_commit_of_the_first(hub, is_mirror):
    hub.next_main, hub.is_mirror = NEW, is_mirror
    jaxmp.open_pretrained(NAME)
    assert jaxmp.load_tokenizer(NAME).encode("A") == [6]


def test_a_revision_can_be_named(hub, tmp_path):
    found = [jaxmp.load_tokenizer(f"{NAME}@{x}").encode("A") for x in ("lower", OLD, NEW)]
    assert found == [[5], [6], [5]]
    with pytest.raises(OSError, match="It has no revision other"):
        jaxmp.load_tokenizer(f"{NAME}@other")
    model = make_model(peft=("ia3",))
    jaxmp.save_adapter(model, tmp_path / "adapter", base=f"{NAME}@lower")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, "lower")


def test_every_chat_template_is_fetched(hub):
    templates = {"chat_template.jinja": b"one", "additional_chat_templates/tools.jinja": b"two"}
    hub.commits[OLD] = CASED | templates
    found = jaxmp.load_tokenizer(NAME).settings["chat_template"]
    assert found == [{"name": "default", "template": "one"}, {"name": "tools", "template": "two"}]
