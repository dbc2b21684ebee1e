import numpy as np
import pytest

from jaxmp.data.batches import Batches
from jaxmp.data.text import load_corpus

TEXT = "naïve\n\n日本語\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "a").write_text(TEXT, encoding, newline=newline)
    assert load_corpus([tmp_path / "a"]).tokens.tobytes() == TEXT.encode()


def test_folders_are_read_in_name_order(tmp_path):
    files = {
        "b.txt": "b",
        "a.md": "a\n",
        "sub/c": "c",
        ".git/d": "d",
        ".e": "e",
        "run/f": "f",
        "g": "\0",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    corpus = load_corpus([tmp_path], exclude=tmp_path / "run")
    assert corpus.tokens.tobytes() == b"a\nb\nc\n"
    assert corpus.left_out == (tmp_path / "g",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ok\ncaf\xe9\n", "a, line 2: the byte 0xe9"),
        (b"\x1f\x8b\0", "a is not text"),
        (b"", "no text"),
    ],
)
def test_what_is_not_text_is_named(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_corpus([tmp_path / "a"])


def batches(seed=0):
    return Batches(np.arange(252, dtype=np.uint8), length=4, size=3, val_fraction=0.1, seed=seed)


def test_an_epoch_sees_every_token_but_the_held_out_once():
    epoch = [batches().training(step) for step in range(15)]
    assert all((batch["targets"] == batch["ids"] + 1).all() for batch in epoch)
    whole = [read(slice(None)) for read in batches().validation(8)]
    held_out = [batch["ids"][batch["mask"][:, 0], 0] for batch in whole]
    assert [len(rows) for rows in held_out] == [3, 2]
    starts = np.concatenate([batch["ids"][:, 0] for batch in epoch] + held_out)
    assert sorted(starts) == list(range(0, 250, 5))


def test_the_order_depends_on_seed_and_step_alone():
    used = batches()
    first, next_epoch = used.training(0)["ids"], used.training(15)["ids"]
    assert (used.training(0)["ids"] == first).all()
    assert (next_epoch != first).any()
    assert (batches(seed=1).training(0)["ids"] != first).any()
