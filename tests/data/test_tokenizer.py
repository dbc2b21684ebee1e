import json
import shutil
import sys

import pytest
import tokenizers

from helpers import PEERS
from jaxmp import load_tokenizer
from jaxmp.cli import main

TEXT = "naïve 日本語\n"


@pytest.mark.parametrize("name", ["bytes", PEERS / "tokenizer", PEERS / "tokenizer/tokenizer.json"])
@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder", "encoder"])
def test_a_fitted_tokenizer_is_saved_with_its_ids(tmp_path, name, architecture):
    ours = load_tokenizer(name).fit(architecture)
    ours.save(tmp_path)
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    again, ids = load_tokenizer(tmp_path).fit(architecture), ours.encode(TEXT)
    framed = {
        "decoder": ids,
        "encoder-decoder": [*ids, ours.end],
        "encoder": [ours.role("cls_token"), *ids, ours.role("sep_token")],
    }
    assert theirs.encode(TEXT).ids == framed[architecture]
    assert theirs.decode(ids) == ours.decode(ids) == TEXT
    assert theirs.get_vocab_size() == ours.size == again.size
    assert (again.identity, again.end) == (load_tokenizer(name).identity, ours.end)
    assert again.sentinels == ours.sentinels
    if architecture == "encoder-decoder":
        assert ours.encode("a<extra_id_1>") == [*ours.encode("a"), ours.sentinels[1]]


def test_a_tokenizer_of_another_architecture_keeps_nothing_of_its_framing(tmp_path):
    assert (
        load_tokenizer("bytes").fit("encoder").fit("encoder-decoder").end
        == load_tokenizer("bytes").fit("encoder-decoder").end
    )
    load_tokenizer(PEERS / "tokenizer").fit("encoder-decoder").save(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"model_max_length": 7}))
    ours = load_tokenizer(tmp_path).fit("decoder")
    ours.save(tmp_path)
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert theirs.encode(TEXT).ids == ours.encode(TEXT)
    assert json.loads(settings.read_text())["model_max_length"] == 7


def test_a_files_own_truncation_and_padding_are_off(tmp_path):
    stored = tokenizers.Tokenizer.from_file(str(PEERS / "tokenizer/tokenizer.json"))
    expected = stored.encode(TEXT).ids
    stored.enable_truncation(2)
    stored.enable_padding(length=99)
    stored.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode(TEXT) == expected


def test_the_older_files_of_bert_and_gpt2(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nA\n##b\n")
    assert load_tokenizer(tmp_path).encode("Ab") == [5, 7]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    assert (load_tokenizer(tmp_path).encode("Ab"), load_tokenizer(tmp_path).end) == ([6, 7], 3)
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    whole = tokenizers.Tokenizer.from_file(str(PEERS / "tokenizer/tokenizer.json"))
    whole.model.save(str(tmp_path))
    assert load_tokenizer(tmp_path).encode(TEXT + "<|endoftext|>") == [*whole.encode(TEXT).ids, 0]


def test_a_missing_or_damaged_tokenizer_and_a_missing_extra_are_named(
    tmp_path, monkeypatch, capsys
):
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json.*--tokenizer"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match="is not a tokenizer"):
        load_tokenizer(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert main(["train", "--tokenizer", str(PEERS / "tokenizer")]) == 2
    assert "Install jaxmp's hf extra" in capsys.readouterr().err
