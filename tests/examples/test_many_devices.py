import jax
import pytest

from examples import many_devices


def test_split_weights_train_alike_in_less_memory(capsys: pytest.CaptureFixture[str]) -> None:
    results = many_devices.main(["--steps", "10", "--layouts", "full", "tensor"])
    full, tensor = results["full"], results["tensor"]
    assert full.losses[-1] < 0.8 * full.losses[0]
    assert tensor.losses == pytest.approx(full.losses, rel=2e-3)
    assert f"{full.losses[-1]:.4f}" in capsys.readouterr().out
    if jax.device_count() == 4:
        whole = sum(leaf.nbytes for leaf in jax.tree.leaves(full.scaler.inner)) * 1.5  # Two moments a weight.
        assert full.bytes_per_device < 0.26 * whole < tensor.bytes_per_device < 0.6 * whole
