"""Array files as they are really saved, and as they are found after a failed copy."""

import io
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from command import ampgraph, attempt
from expect import same_bits

from amp._cli.inputs import parse

X = np.arange(24, dtype=np.float32).reshape(4, 6) / 4


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text("def f(x): return x @ x.T\n")


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def with_shape(shape):
    return saved(
        np.lib.format.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )


@pytest.mark.parametrize("array", [X, X.T, X[1, 1], X[:0]], ids=["C", "Fortran", "scalar", "empty"])
@pytest.mark.parametrize("save", [jnp.save, np.savez, np.savez_compressed])
def test_bfloat16(save, array):
    half, name = np.asarray(array).astype(jnp.bfloat16), "x.npy" if save is jnp.save else "x.npz"
    save(name, half)
    _, got = parse(name)
    assert same_bits(got if save is jnp.save else got["arr_0"], half)


def test_the_command_takes_bfloat16():
    np.savez("x.npz", x=jnp.asarray(X, jnp.bfloat16))
    assert "bf16[4,6] = input x" in ampgraph("dump m.py:f -f text -i x.npz")


def test_what_else_a_zip_file_holds_is_passed_over():
    others = {"README.txt": "hello", "notes/": "", "__MACOSX/._x.npy": "attributes"}
    Path("x.npz").write_bytes(zipped({"x.npy": saved(np.save, X.astype(">f8")), **others}))
    assert same_bits(parse("x.npz")[1], {"x": X})


REFUSED = {
    "empty.npy": (b"", "No data"),
    "cut.npy": (saved(np.save, X)[:-9], "24"),
    "cut.npz": (saved(np.savez, x=X)[:-40], "zip"),
    "huge.npy": (with_shape((10**8, 10**8)), "too large"),
    "pointer.npy": (b"version https://git-lfs.github.com/spec/v1\n", "plain arrays"),
    "torch.npz": (zipped({"archive/data.pkl": "."}), "no .npy file"),
    "text.npz": (zipped({"x.npy": "1,2"}), "'x' in"),
    "labels.npz": (saved(np.savez, x=X, names=["a"]), "'names' in"),
    "float8.npy": (saved(np.save, X.astype(jnp.float8_e4m3fn)), "FP8"),
    "record.npy": (saved(np.save, np.zeros(2, "i1,i1")), "dtype"),
    "double.npy": (saved(np.save, [1e300]), "do not fit in float32"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("line", ["dump m.py:f -i", "calibrate m.py:f --batch"])
def test_a_refusal_names_the_file(line, name):
    content, phrase = REFUSED[name]
    Path(name).write_bytes(content)
    code, _, said = attempt(line, name)
    assert code == 2 and repr(name) in said and phrase in said and "Fix: " in said


def test_a_folder():
    Path("x.npy").mkdir()
    assert "'x.npy': is a directory" in attempt("dump m.py:f -i x.npy").err


def test_damage_to_any_byte_of_an_archive_is_harmless_or_names_the_file():
    whole, refused = saved(np.savez_compressed, x=X), 0
    for at in range(len(whole)):
        Path("x.npz").write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        try:
            got = parse("x.npz")[1]
        except ValueError as error:
            assert "'x.npz'" in str(error)
            refused += 1
        else:
            assert same_bits(got, {"x": X}), at
    assert refused > len(whole) / 2


def test_keys_that_clash_name_their_file():
    np.savez("clash.npz", **{"x": X, "x/b": X})
    code, _, said = attempt("dump m.py:f --input clash.npz")
    assert code and "'x/b' is given twice" in said and "clash.npz" in said
