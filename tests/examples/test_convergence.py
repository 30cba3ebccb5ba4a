import functools
import math
from pathlib import Path

import jax
import numpy as np
import pytest
from hopper import stand_ins_expected

import amp
from examples import convergence


def test_runs_follow_fp32_and_are_not_repeated(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    tiny = ["--tiny", "--out", str(tmp_path)]
    records = convergence.main([*tiny, "--runs", "fp32", "fp16-O2", "fp8"])
    final = {name: record["validation"][-1][1] for name, record in records.items()}
    assert final["fp32"] < 0.7 * math.log(256)
    for name in ("fp16-O2", "fp8"):
        assert final[name] != final["fp32"]
        assert final[name] == pytest.approx(final["fp32"], rel=0.03)
    assert records["fp8"]["float8_matmuls"] == 4
    assert len(set(records["fp16-O2"]["scales"])) > 1
    assert f"{final['fp8'] / final['fp32'] - 1:+.2%}" in capsys.readouterr().out
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")

    assert convergence.main([*tiny, "--runs", "fp8"]) == records
    assert "fp8: already finished" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="steps=80, not 7"):
        convergence.main([*tiny, "--steps", "7"])


def test_there_is_nothing_to_plot_in_an_empty_folder(tmp_path: Path) -> None:
    with pytest.raises(SystemExit, match="no finished run"):
        convergence.main(["--plot", "--out", str(tmp_path)])


def test_the_full_model_has_ten_million_parameters() -> None:
    net = amp.model(functools.partial(convergence.gpt, settings=convergence.Settings()))
    params, _ = jax.eval_shape(net.init, jax.random.key(0), np.zeros((1, 9), np.int32))
    assert sum(weight.size for weight in params.values()) > 10_000_000


@stand_ins_expected
def test_all_kernels_puts_them_to_use() -> None:
    settings = convergence.Settings(depth=1, **convergence.ALL_KERNELS)
    net = amp.model(functools.partial(convergence.gpt, settings=settings), level="O2", device="H100")
    fusions = net.report(np.zeros((settings.batch, settings.length + 1), np.int32)).fusions
    made = {kind: detail for kind, is_made, detail in fusions if is_made}
    assert made.keys() >= {"mlp", "layer-norm"}
    assert "drawing dropout" in made["attention"] and "skipping rows" in made["cross-entropy"]


def test_a_window_holds_pairs_of_bytes_and_then_padding() -> None:
    settings = convergence.Settings(length=4, padding=0.5, token_bytes=2)
    windows = convergence.windows_at(np.arange(20, dtype=np.uint8), np.array([0, 2]), settings)
    assert windows.tolist() == [[256, 770, 1284, 1798, 2312], [770, 1284, 1798, -1, -1]]
