import os
import subprocess
import sys
from pathlib import Path

import pytest
from expect import explained

from amp.lists import Policy

FIXTURE = Path(__file__).parents[1] / "fixtures" / "policy_v1.toml"
TEXT = FIXTURE.read_text(encoding="utf-8")
POLICY = Policy(
    dtype="float16",
    level="O2",
    fuse=False,
    float8_min_size=4096,
    deny=["param:filters", "product:3"],
    wide=["scope:décodeur/ffn[0]"],
    allow=["conv2d_transpose"],
    reasons={
        "param:filters": "an operand reaches 2.1e+05, over float16's 65504",
        "scope:décodeur/ffn[0]": 'its "result" reaches 8.4e+04',
        "conv2d_transpose": "measured to be safe",
    },
)


def loaded(tmp_path, content):
    path = tmp_path / "policy.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Policy.load(path)


def test_unfused_is_saved_and_loaded(tmp_path):
    fixture, policy = FIXTURE.with_name("policy_v1_unfused.toml"), Policy(unfused=["attention", "norm"])
    assert Policy.load(fixture) == policy != Policy()
    assert policy.to_toml() == fixture.read_text(encoding="utf-8")
    with pytest.raises(
        ValueError, match=r"Unknown kind of fusion 'atention'.*\n  In .*policy.toml\n  Fix: use"
    ):
        loaded(tmp_path, 'version = 1\nunfused = ["atention"]')


def test_a_version_1_file_opens_and_is_what_save_writes(tmp_path):
    policy = Policy.load(FIXTURE)
    assert (policy, policy.reasons) == (POLICY, POLICY.reasons)
    POLICY.save(tmp_path / "again.toml")
    assert (tmp_path / "again.toml").read_text(encoding="utf-8") == TEXT


def test_any_name_and_reason_survive(tmp_path):
    odd = "a\"b\\c\n[deny]\r\t#'<权重>\x00\x7f\u2028😀"
    policy = Policy(deny=[f"scope:{odd}"], reasons={f"scope:{odd}": odd})
    again = loaded(tmp_path, policy.to_toml())
    assert (again, again.reasons) == (policy, policy.reasons)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace('"float16"', '"FP16"'),
        TEXT.replace('"float16"', '"half"').replace('"O2"', '"o2"'),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "FP16", "half"],
)
def test_other_ways_to_save_it_read_alike(tmp_path, content):
    assert loaded(tmp_path, content) == POLICY


def test_a_short_file_by_hand(tmp_path):
    text = 'version = 1\ndtype = "bf16"\ndeny = ["conv2d", "scope:head"]'
    assert loaded(tmp_path, text) == Policy(deny=["conv2d", "scope:head"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no 'version'"),
        ('version = "1"', "'version' is '1'"),
        ("version = 2\nnew_key = 1", "has version 2, and this ampgraph reads up to version 1"),
        ('version = 1\ndtpye = "f16"', "Unknown key 'dtpye'. Did you mean 'dtype'?"),
        ('version = 1\ndtype = "float32"', "'float32' is not a half-precision dtype"),
        ('version = 1\nfuse = "no"', "fuse is 'no'"),
        ('version = 1\nlevel = "O1"\nlevel = "O2"', "line 3"),
        ('version = 1\ndeny = ["exp"]\nallow = ["exp"]', "'exp' is in both allow and deny"),
        ('version = 1\ndeny = ["conv2"]', "Unknown op 'conv2'"),
        ("version = 1\ndeny = 3", "'deny' is 3"),
        ('version = 1\n[deny]\ndtype = "f16"', "'dtype' is inside [deny]"),
        ("version = 1\n[deny]\nexp = true", "The reason for 'exp' is True"),
        ('version = 1\n[deny]\nscope:head = ""', "scope:head"),
        (b"version = 1 # \xe9", "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, cause):
    with pytest.raises(ValueError) as caught:
        loaded(tmp_path, content)
    first, place, fix = str(caught.value).split("\n")
    assert cause in first
    assert place == f"  In {tmp_path / 'policy.toml'}"
    assert fix.startswith("  Fix: ")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "policy.toml"
    POLICY.save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left on device: .*policy\.toml"):
        Policy().save(path)
    assert Policy.load(path) == POLICY
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_mode(tmp_path):
    real, link = tmp_path / "real.toml", tmp_path / "link.toml"
    real.touch(0o600)
    link.symlink_to(real)
    POLICY.save(link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777, Policy.load(real)) == (True, 0o600, POLICY)


def test_another_process_reads_and_writes_it_in_any_locale_without_jax(tmp_path):
    code = "import sys, amp; amp.Policy.load(sys.argv[1]).save(sys.argv[2]); assert 'jax' not in sys.modules"
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", code, FIXTURE, tmp_path / "copy.toml"]
    subprocess.run(command, check=True, cwd=FIXTURE.parents[2], env=ascii_only)
    assert (tmp_path / "copy.toml").read_text(encoding="utf-8") == TEXT


@pytest.mark.parametrize("spelling", ["float8", "FP8", "f8"])
def test_float8_is_bfloat16_outside_large_matmuls(spelling):
    policy = Policy(dtype=spelling)
    assert (policy.dtype, policy.half, policy.float8_min_size) == ("float8", "bfloat16", 2048)
    assert Policy(dtype="half").half == "float16"


@pytest.mark.parametrize("size", [0, 1.5, True, "2048"])
def test_float8_min_size_is_a_count(size):
    with explained(ValueError, "float8_min_size is", "Policy(", "whole number"):
        Policy(float8_min_size=size)
