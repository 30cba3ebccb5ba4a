import functools
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pytest

import amp
from examples import digits

EPOCHS = 3
FP16 = ["--epochs", str(EPOCHS), "--seeds", "1", "--precision", "fp16"]


@pytest.fixture(scope="module", autouse=True)
def compile_once() -> Iterator[None]:
    """A trainer holds no training state, so the tests can share what it compiled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(digits, "Trainer", functools.cache(digits.Trainer))
        yield


def test_every_precision_learns(capsys: pytest.CaptureFixture[str]) -> None:
    runs = digits.main(["--epochs", str(EPOCHS), "--seeds", "1"])
    table = capsys.readouterr().out
    assert list(runs) == ["fp32", "fp16", "bf16"]
    for name, (run,) in runs.items():
        accuracy = digits.Trainer(name, EPOCHS).accuracy(run)
        assert accuracy > 0.95
        assert f"{accuracy:.2%}" in table


def test_a_resumed_run_equals_an_uninterrupted_one(
    tmp_path: Path, capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    command = [*FP16, "--checkpoint", str(tmp_path)]
    trainer = digits.Trainer("fp16", EPOCHS)
    epoch = trainer.epoch

    def epoch_with_ctrl_c(*args: Any) -> Any:
        signal.raise_signal(signal.SIGINT)
        return epoch(*args)

    # GPU convolutions need not be deterministic.
    with jax.default_device(jax.devices("cpu")[0]):
        expected = digits.main(FP16)
        digits.main([*command, "--stop-after", "1"])
        assert "Stopped after epoch 1 of 3.\nTo resume" in capsys.readouterr().out
        with monkeypatch.context() as patch:
            patch.setattr(trainer, "epoch", epoch_with_ctrl_c)
            digits.main(command)
        assert "Stopped after epoch 2 of 3.\nTo resume" in capsys.readouterr().out
        resumed = digits.main(command)
    assert "Resuming after epoch 2" in capsys.readouterr().out

    # The scaler has counted more than an epoch's steps, so a fresh one could not pass.
    assert amp.scaler_state(expected["fp16"][0].opt_state).good_steps > trainer.batches
    assert jax.tree.structure(resumed) == jax.tree.structure(expected)
    for (path, got), wanted in zip(
        jax.tree.leaves_with_path(resumed), jax.tree.leaves(expected), strict=True
    ):
        assert np.asarray(got).tobytes() == np.asarray(wanted).tobytes(), jax.tree_util.keystr(path)


def test_a_checkpoint_with_other_settings_is_refused(tmp_path: Path) -> None:
    command = [*FP16, "--checkpoint", str(tmp_path), "--stop-after", "1"]
    digits.main(command)
    with pytest.raises(SystemExit, match=r"made with .*'seeds': 1.* this run has .*'seeds': 2"):
        digits.main([*command, "--seeds", "2"])


def test_example_gives_a_model_and_its_arguments() -> None:
    net, args = digits.example()
    assert "conv2d_transpose" in str(net.graph(*args))
