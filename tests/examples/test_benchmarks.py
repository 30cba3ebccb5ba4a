import importlib
import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples" / "benchmarks"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.1")
    return importlib.import_module("run")


@pytest.mark.parametrize(("workload", "contender"), [("gpt2", "O2-fp16"), ("unet", "ops-O1-fp16")])
def test_a_contender_is_checked_and_timed(run, tmp_path, workload, contender):
    assert run.main([workload, "--tiny", "--only", contender, "--json", str(tmp_path / "out.json")]) == 0
    reference, row = json.loads((tmp_path / "out.json").read_text())[workload]
    assert (reference["contender"], row["contender"]) == ("fp32", contender)
    assert row["ms"] > 0 and 0 < row["gradient error"] < 0.05


def test_a_wrong_contender_is_not_timed(run, monkeypatch, capsys):
    def doubled(workload):
        return lambda *args: 2 * workload.loss(run.plain, *args)

    monkeypatch.setitem(run.JAX_CONTENDERS, "O1", run.Contender(doubled))
    assert run.main(["resnet50", "--tiny", "--only", "O1"]) == 1
    assert "failed check" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "kinds"),
    [
        ("gpt2", {"attention": 12, "variance": 25, "padding": 1, "cross-entropy": 1, "centring": 1}),
        ("resnet50", {"variance": 53, "norm": 53, "pooling": 1}),
        ("unet", {"variance": 14, "norm": 14}),
    ],
)
def test_the_rewrites_fire_on_the_full_sizes(run, target, kinds):
    fn, args = getattr(importlib.import_module("targets"), target)()
    report = run.amp.autocast(fn, level="O2").report(*args)
    found = [kind for kind, _, _ in report.fusions]
    assert {kind: found.count(kind) for kind in found} == kinds
    assert report.half_flops_share > 0.999
