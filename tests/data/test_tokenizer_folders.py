"""A tokenizer's folder gives what it gives in transformers, or is refused."""

import json

import pytest
import tokenizers

from commands import run
from helpers import PEERS
from jaxmp import load_tokenizer, open_pretrained, save_pretrained
from jaxmp.data.corpus import open_corpus
from jaxmp.data.indexed_files import files_of
from jaxmp.data.sources import find_sources
from tokenizer_folders import CASES, TEXTS, VOCABULARIES, ids_of, lay_out

UNSET = {"padding_side": "right", "truncation_side": "right", "chat_template": None}
UNSET |= {"model_max_length": int(1e30)}


def assert_agrees(tokenizer, case):
    expected = CASES[case]
    assert [tokenizer.encode(text) for text in TEXTS] == ids_of(case)
    assert [tokenizer.decode(ids) for ids in ids_of(case)] == expected["decoded"]
    assert tokenizer.size == expected["size"]
    assert {role: tokenizer.role(role) for role in expected["roles"]} == expected["roles"]


@pytest.mark.parametrize("case", CASES)
def test_a_folder_and_its_export_agree_with_transformers(tmp_path, case):
    tokenizer = load_tokenizer(lay_out(tmp_path / "base", case))
    assert_agrees(tokenizer, case)

    tokenizer.fit("decoder").save(tmp_path)
    assert_agrees(load_tokenizer(tmp_path), case)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    alone = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    alone.encode_special_tokens = config.get("split_special_tokens", False)
    start = [] if tokenizer.document_start is None else [tokenizer.document_start]
    assert [alone.encode(text).ids for text in TEXTS] == [start + ids for ids in ids_of(case)]
    if isinstance(templates := config.get("chat_template"), list):
        config["chat_template"] = {x["name"]: x["template"] for x in templates}
    assert {name: config.get(name, x) for name, x in UNSET.items()} == CASES[case]["settings"]
    assert config.keys() >= CASES[case]["files"]["tokenizer_config.json"].keys()


@pytest.mark.parametrize(
    ("case", "files", "settings", "message"),
    [
        ("vocab.txt, BertTokenizer", {}, {"tokenizer_class": "BertJapaneseTokenizer"}, "Japanese"),
        ("vocab.txt, BertTokenizer", {}, {"word_tokenizer_type": "mecab"}, 'to "mecab"'),
        ("vocab.txt, BertTokenizer", {}, {"tokenizer_class": "GPT2Tokenizer"}, "not suit its voc"),
        ("vocab.txt, BertTokenizer", {}, {"do_lower_case": "no"}, "of the wrong type"),
        ("vocab.txt, BertTokenizer", {}, {"added_tokens_decoder": []}, "of the wrong type"),
        ("vocab.txt, BertTokenizer", {}, {"added_tokens_decoder": {"a": {}}}, "of the wrong type"),
        ("vocab.txt, BertTokenizer", {}, {"eos_token": 3}, "of the wrong type"),
        ("vocab.txt, BertTokenizer", {"added_tokens.json": "{"}, {}, "is not valid JSON"),
        ("vocab.json, GPT2Tokenizer", {}, {"tokenizer_class": "CLIPTokenizer"}, "CLIPTokenizer"),
        ("byte-level, GPT2Tokenizer", {}, {"tokenizer_class": "LlamaTokenizer"}, "does not suit"),
        ("byte-level, GPT2Tokenizer", {}, {"do_lower_case": True}, "sets do_lower_case to true"),
        ("byte-level, GPT2Tokenizer", {}, {"fix_mistral_regex": True}, "fix_mistral_regex"),
        (
            "byte-level, GPT2Tokenizer",
            {},
            {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": True},
            "sets add_prefix_space to true",
        ),
        ("wordpiece-extended, TokenizersBackend", {}, {"do_lower_case": False}, "do_lower_case"),
        (
            "unigram, T5Tokenizer",
            {},
            {"tokenizer_class": "AlbertTokenizer"},
            "--tokenizer: /.*json",
        ),
    ],
)
def test_what_jaxmp_cannot_reproduce_is_refused(tmp_path, case, files, settings, message):
    with pytest.raises(ValueError, match=message):
        load_tokenizer(lay_out(tmp_path, case, files, **settings))


def test_the_file_of_a_refused_folder_is_used_as_it_is(tmp_path):
    lay_out(tmp_path, "unigram, T5Tokenizer", tokenizer_class="AlbertTokenizer")
    assert_agrees(load_tokenizer(tmp_path / "tokenizer.json"), "unigram, TokenizersBackend")


def test_an_exported_byte_tokenizer_follows_the_changes_to_its_folder(tmp_path):
    load_tokenizer("bytes").save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert load_tokenizer(tmp_path).identity == "bytes"
    assert load_tokenizer(tmp_path).settings == {"chat_template": "{{ messages }}"}
    (tmp_path / "added_tokens.json").write_text('{"[ITEM]": 256}')
    assert load_tokenizer(tmp_path).encode("a[ITEM]") == [97, 256]


def test_a_long_text_gets_its_leading_space_only_once(tmp_path):
    text, file = "the cat is here " * 5000 + "end\n", VOCABULARIES / "byte-fallback.json"
    (tmp_path / "text.txt").write_text(text)
    whole = tokenizers.Tokenizer.from_file(str(file)).encode(text, add_special_tokens=False).ids
    corpus = open_corpus(find_sources([tmp_path]), load_tokenizer(file))
    assert corpus[:].tolist() == [1, *whole, 2]  # The tokenizer puts a BOS before a text.


def test_prepared_data_is_refused_by_a_tokenizer_that_would_encode_it_otherwise(tmp_path):
    def folder(name, *added, **settings):
        files = {"added_tokens.json": {token: 1000 + n for n, token in enumerate(added)}}
        return lay_out(tmp_path / name, "vocab.txt, BertTokenizer", files, **settings)

    (tmp_path / "text.txt").write_text("<user> The cat <bot>")
    own = folder("own", "<user>", "<bot>")
    assert run(f"prepare {tmp_path / 'text.txt'} --tokenizer {own} --out {tmp_path / 'x'}") == 0
    sources = find_sources([tmp_path / "x"])
    remarks = open_corpus(sources, load_tokenizer(own).fit("encoder-decoder")).remarks
    assert not any("prepare it again" in remark for remark in remarks)
    for other in (
        folder("a", "<bot>", "<user>"),
        folder("b", "<user>", "<bot>", do_lower_case=False),
    ):
        with pytest.raises(ValueError, match="with other added tokens or settings"):
            open_corpus(sources, load_tokenizer(other))

    notes = json.loads((path := files_of(tmp_path / "x").notes).read_text())
    path.write_text(json.dumps({k: x for k, x in notes.items() if "tokenizer_" not in k}))
    assert "ignored added_tokens.json" in open_corpus(sources, load_tokenizer(own)).remarks[0]


def test_an_export_warns_of_a_tokenizer_that_is_larger_than_its_embedding(tmp_path):
    with pytest.warns(UserWarning, match="has 256 ids, but the model's embedding has 61"):
        save_pretrained(open_pretrained(PEERS / "gpt"), tmp_path, tokenizer=load_tokenizer("bytes"))
