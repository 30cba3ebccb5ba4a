"""The command's habits: its inputs, errors, streams and files."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from command import ampgraph, attempt
from rich.cells import cell_len

import amp
from amp._cli import main
from amp._cli.inputs import parse
from amp._cli.target import load

ROOT = Path(__file__).parents[2]
MODEL = """\
import sys
import jax, jax.numpy as jnp
import amp
from amp.graph import layers

print("loading", sys.argv[1:])
size = 3

def product(w, x):
    return x @ w

def options(params, x, scale=2, *, flip=False):
    return (x.T if flip else x) @ params["dense"]["w"] * scale

def example():
    return product, (jnp.ones((8, 8)), jnp.ones((4, 8)))

def broken(x):
    raise RuntimeError("no such layer")

def quits(x):
    sys.exit(0)

def no_pair():
    return product

@amp.model(dtype="float16", deny=["scope:last"])
def net(x, key, *, shift):
    return layers.linear(layers.linear(x, 8), 8, name="last") + shift + jax.random.normal(key)

jitted = jax.jit(amp.autocast(product, dtype="float16"))

@amp.model
def giant(x):
    return layers.linear(x, 1_000_000)
"""
BOTH = "--input f32[8,8] f32[4,8]"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("COLUMNS", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def python(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], env=environment, text=True, **options)


@pytest.mark.parametrize(
    ("text", "name", "dtype", "shape"),
    [
        ("f32[8,3,32,32]", None, "float32", (8, 3, 32, 32)),
        ("float32[8, 3]", None, "float32", (8, 3)),
        ("F32[8x3]", None, "float32", (8, 3)),
        ("i32[]", None, "int32", ()),
        (" images = bf16[2,] ", "images", "bfloat16", (2,)),
        ("fp16(0, 3)", None, "float16", (0, 3)),
        ("mask=bool[4]", "mask", "bool", (4,)),
        ("u8", None, "uint8", ()),
        ("key[2]", None, "key<fry>", (2,)),
    ],
)
def test_inputs_as_people_type_them(text, name, dtype, shape):
    got, value = parse(text)
    assert (got, str(value.dtype), value.shape) == (name, dtype, shape)


def test_named_inputs_find_their_parameters():
    assert [a.shape for a in load("model.py:product", ["x=f32[4,8]", "f32[8,2]"])[1]] == [(8, 2), (4, 8)]
    assert [a.shape for a in load("model.py:example", ["x=f32[5,8]"])[1]] == [(8, 8), (5, 8)]
    text = ampgraph("dump model.py:options -f text -i flip=True x=f32[8,4] params/dense/w=f32[8,2]")
    assert "f32[8,2] = input params/dense/w" in text
    assert "transpose(" in text
    assert "f32[8] = input shift" in ampgraph("dump model.py:net -f text -i f32[4,8] shift=f32[8]")


def test_files_give_real_arrays():
    w, x = np.arange(16.0).reshape(8, 2), np.ones((4, 8), np.float32)
    np.save("w.npy", w)
    np.save("a=b.npy", x)
    np.savez("named.npz", x=x, w=w)
    np.savez("ordered.npz", w, x)
    for inputs in (["w.npy", "a=b.npy"], ["x=a=b.npy", "w=w.npy"], ["named.npz"], ["ordered.npz"]):
        fn, args = load("model.py:product", inputs)
        np.testing.assert_allclose(fn(*args), x @ w)
    assert load("model.py:product", ["w=named.npz", "f32[1]"])[1][0].keys() == {"w", "x"}


def test_a_target_may_be_a_module_or_come_last(monkeypatch):
    monkeypatch.delitem(sys.modules, "model", raising=False)
    assert ampgraph(f"dump {BOTH} model.py:product") == ampgraph(f"dump model:product {BOTH}")
    del sys.modules["model"]


@pytest.mark.parametrize(
    ("line", "cause", "fix"),
    [
        ("", "No target", "model.py:net"),
        ("modle.py:net", "no file 'modle.py'. Did you mean 'model.py'?", "check the path"),
        ("nowhere.inner:net", "no module 'nowhere.inner'", "nowhere/inner.py:name"),
        ("model.py", "has no ':name'", "file.py:name"),
        ("model.py:prodcut", "Did you mean 'product'?", "name one of"),
        ("model.py:size", "cannot be called", "name a model"),
        ("model.py:no_pair", "returned a function", "return (fn, args)"),
        ("syntax.py:f", "SyntaxError", "correct syntax.py:f"),
        ("imports.py:f", "No module named 'not_installed'", "install 'not_installed'"),
        ("model.py:broken -i f32[1]", 'model.py:19: raise RuntimeError("no such layer")', "--traceback"),
        ("model.py:quits -i f32[1]", "SystemExit", "__main__"),
        ("model.py:product -i f32[1]", "takes (w, x), but got 1 input: none for x", "one --input for each"),
        ("model.py:product -i f32[1] f32[1] f32[1]", "got 3 inputs", "one --input for each"),
        ("model.py:product -i f32[3,3] f32[4,8]", "model.py:10: return x @ w", "shapes and dtypes"),
        ("model.py:product -i xx=f32[1]", "Did you mean 'x'?", "one of those names"),
        ("model.py:product -i x=f32[1] x=f32[1]", "given twice", "once"),
        ("model.py:product -i f32[8,-1]", "Cannot read --input 'f32[8,-1]'", "'f32[8,3]'"),
        ("model.py:product -i f33[8]", "Unknown dtype 'f33'", "use f32"),
        ("model.py:product -i lost.npy", "no file 'lost.npy'", "check the path"),
        ("model.py:product -i objects.npy", "does not hold plain arrays", "never loaded"),
        ("model.py:product -i wide.npy", "do not fit in int32", "np.save"),
        ("model.py:example --deny sofmax", "Did you mean 'softmax'?", "an op name"),
        ("model.py:example --why sofmax", "Did you mean 'softmax'?", "an op name"),
        ("model.py:example --why scope:none", "matches nothing", "--by scope"),
        ("model.py:example --stage cast", "Did you mean 'casts'?", "traced, assign"),
        ("model.py:example --backward", "means nothing to the format table", "--format text"),
        ("model.py:example -o missing/out.txt", "there is no folder 'missing'", "give -o a file"),
        ("model.py:example -o .", "it is a folder", "give -o a file"),
    ],
)
def test_a_mistake_gets_a_cause_and_a_fix(line, cause, fix):
    Path("syntax.py").write_text("def f(:")
    Path("imports.py").write_text("import not_installed")
    np.save("objects.npy", np.array([{}], object))
    np.save("wide.npy", np.array([2**40]))
    code, out, err = attempt(f"dump {line}")
    message = err[err.index("ampgraph: error: ") :]
    assert (code, out) == (2, "")
    assert cause in message.partition("\n  Fix: ")[0]
    assert fix in message.partition("\n  Fix: ")[2]
    assert len(message.splitlines()) <= 3
    assert "Traceback" not in err


def test_a_traceback_comes_on_request():
    code, _, err = attempt("dump model.py:broken -i f32[1] --traceback")
    assert code == 2
    assert "Traceback (most recent call last)" in err


def test_a_failed_run_leaves_the_output_whole(monkeypatch):
    Path("out.json").write_text("precious")
    assert attempt("dump model.py:broken -i f32[1] -o out.json").code == 2

    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert "Cannot write 'out.json': No space left" in attempt("dump model.py:example -o out.json").err
    assert Path("out.json").read_text() == "precious"
    assert sorted(os.listdir()) == ["model.py", "out.json"]


def test_an_output_keeps_its_link_and_mode_and_picks_the_format():
    Path("real").touch(0o600)
    Path("out.json").symlink_to("real")
    assert ampgraph("dump model.py:example -o out.json") == ""
    assert json.loads(Path("real").read_text())["version"] == 1
    assert Path("real").stat().st_mode & 0o777 == 0o600


def test_only_results_go_to_stdout():
    _, out, err = attempt("dump model.py:example -f json --deny scope:absent")
    assert "matches nothing" in json.loads(out)["warnings"][0]
    assert err.startswith("loading []\nampgraph: warning: The selector 'scope:absent' matches nothing")


def test_flags_beat_the_file_which_beats_the_decorator():
    def policy(flags):
        found = json.loads(ampgraph(f"dump model.py:net -i f32[4,8] shift=f32 -f json {flags}"))["policy"]
        return found["dtype"], found["level"], found["deny"]

    amp.Policy(level="O2").save("policy.toml")
    assert policy("") == ("float16", "O1", ["scope:last"])
    assert policy("--deny exp,log") == ("float16", "O1", ["exp", "log"])
    assert policy("--policy policy.toml") == ("bfloat16", "O2", [])
    assert policy("--policy policy.toml --dtype fp16") == ("float16", "O2", [])


def test_a_jitted_autocast_is_dumped_as_the_function_inside():
    assert ampgraph(f"dump model.py:jitted {BOTH}") == ampgraph(f"dump model.py:product {BOTH} --dtype f16")


def test_no_weight_is_allocated():
    text = ampgraph("dump model.py:giant -i f32[1000000,1000000]")
    assert "100.0% of matmul FLOPs in half" in text
    assert re.search(r"backward pass: [\d.]+ TiB", text)
    assert all(array.size < 10**9 for array in jax.live_arrays())


def test_help_and_version_do_not_import_jax():
    for arguments, expected in (
        ("--help", "exit codes"),
        ("dump --help", "examples:"),
        ("--version", "ampgraph"),
    ):
        done = python("-X", "importtime", "-m", "amp", *arguments.split(), capture_output=True, check=True)
        assert expected in done.stdout
        assert not re.search(r"\| +(jax|numpy)$", done.stderr, re.MULTILINE)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = python("-m", "amp", "lists", "-f", "json", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("format_name", ["table", "diff"])
def test_colour_only_on_a_terminal_that_wants_it(format_name, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def on_a_terminal():
        monkeypatch.setattr(sys, "stdout", Terminal())
        assert main(["dump", "model.py:example", "-f", format_name]) == 0
        return sys.stdout.getvalue()

    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b" not in ampgraph("dump model.py:example -f", format_name)
    coloured = on_a_terminal()
    monkeypatch.setenv("NO_COLOR", "1")
    assert coloured != on_a_terminal()
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured).split() == on_a_terminal().split()


@pytest.mark.parametrize("width", [30, 60, 80])
def test_a_narrow_terminal_loses_no_word(width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    text = ampgraph("dump model.py:example")
    assert max(map(cell_len, text.splitlines())) <= width
    nodes = json.loads(ampgraph("dump model.py:example -f json"))["after"]["nodes"]
    wanted = " ".join(f"{node['op']} {node['precision']} {node['reason']}" for node in nodes)
    assert {*re.split(r"[\s,]+", wanted), "model.py:10", "param:w"} <= {*re.split(r"[\s,]+", text)}


def test_a_table_suits_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["lists", "exp"]) == 0
    assert "exponentials" in sys.stdout.buffer.getvalue().decode("ascii")
    assert b"\\u" not in sys.stdout.buffer.getvalue()


def test_the_lists_in_force():
    def lists_of(op, flags=""):
        families = json.loads(ampgraph(f"lists -f json {flags}"))["families"]
        return [(family["list"], family["reason"]) for family in families if op in family["members"]]

    assert lists_of("exp") == [("deny", amp.lists.family_of("exp").reason)]
    amp.Policy(deny=["conv"], reasons={"conv": "it overflowed"}).save("policy.toml")
    assert lists_of("conv", "--policy policy.toml") == [("deny", "it overflowed")]
    assert lists_of("conv2d", "--policy policy.toml") == []
    assert all(family.name in ampgraph("lists") for family in amp.lists.FAMILIES[:3])
    assert "exponentials" not in ampgraph("lists softmax")
    assert "Did you mean 'softmax'?" in attempt("lists sofmax").err
