"""What `-o` may and may not write."""

import json

import pytest

from amp._cli import main

MODEL = "def double(x):\n    return 2 * x\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MODEL)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("-o mine.py", "reads"),
        ("-o graph.png", "cannot write a .png"),
        ("--policy no.toml", "no policy file"),
    ],
)
def test_a_mistake_is_explained_and_loses_nothing(tmp_path, capsys, flags, phrase):
    assert main(f"dump mine.py:double --input f32[2] {flags}".split()) == 2
    assert phrase in capsys.readouterr().err
    assert (tmp_path / "mine.py").read_text() == MODEL


def test_the_suffix_chooses_the_format(tmp_path):
    assert main(["lists", "-o", "lists.json"]) == 0
    assert json.loads((tmp_path / "lists.json").read_text())["families"]
