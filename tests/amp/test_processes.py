"""Training in two processes, and in one that is killed."""

import pickle
import shutil
import signal
import socket
from pathlib import Path
from subprocess import PIPE

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import sharded
import small_run

import amp


@pytest.fixture(autouse=True)
def cpu():
    with sharded.on_the_cpu():
        yield


@pytest.fixture(scope="module")
def undisturbed():
    with sharded.on_the_cpu():
        runs = jax.device_get(list(small_run.history(small_run.start())))
    assert tuple(i for i, run in enumerate(runs) if run["opt_state"].skipped) == small_run.OVERFLOWS
    return runs


def test_two_processes_match_one_device_and_skip_together(tmp_path, undisturbed):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = [small_run.launch("share", port, rank, tmp_path / str(rank)) for rank in range(2)]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()

    for rank in range(2):  # The rows that overflow are on the last device of the second.
        found = pickle.loads((tmp_path / str(rank)).read_bytes())
        for layout in ("data", "full"):
            for run, wanted in zip(found[layout], undisturbed, strict=True):
                for shards, whole in zip(run, jax.tree.leaves(wanted), strict=True):
                    assert len(shards) == 2
                    for index, part in shards:
                        assert part.size == (
                            whole.size // 4 if layout == "full" and whole.ndim else whole.size
                        )
                        # The scalars are the scaler's fields and the counts of steps.
                        slack = 2e-3 * np.abs(whole).max() if whole.ndim else 0
                        np.testing.assert_allclose(part, whole[index], rtol=0, atol=slack)
        updates, scales = ([part.item() for _, part in shards] for shards in found["manual"])
        assert (updates, scales) == ([0, 0], [2**9, 2**9])


def test_a_killed_run_resumes_bit_for_bit(tmp_path, undisturbed):
    with small_run.launch("train", tmp_path, stdin=PIPE, stdout=PIPE) as process:
        try:
            for step in range(1, 5):  # It waits for a line after each step, so it cannot finish first.
                assert process.stdout.readline() == f"{step}\n"
                print(file=process.stdin, flush=True)
        finally:
            process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL

    steps = []
    resumed = small_run.train(tmp_path, steps.append)
    assert steps in ([5, 6, 7, 8], [6, 7, 8])  # It died during the fifth step, or while or after saving it.
    assert jax.tree.structure(resumed) == jax.tree.structure(undisturbed[-1])
    for got, wanted in zip(jax.tree.leaves(resumed), jax.tree.leaves(undisturbed[-1]), strict=True):
        assert np.asarray(got).tobytes() == wanted.tobytes()


def test_the_first_versions_checkpoint_opens_and_trains_on(tmp_path, undisturbed):
    """Never write this fixture again: users hold checkpoints like it. It is `small_run` after four steps."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/checkpoint_v1", tmp_path / "copy")
    with ocp.StandardCheckpointer() as saver:
        run = saver.restore(folder, small_run.start())
    assert {name: weight.shape for name, weight in run["params"].items()} == {
        "encoder/linear_0/weight": (8, 8),
        "encoder/batch_norm_0/weight": (8,),
        "encoder/batch_norm_0/bias": (8,),
        "head/weight": (8, 8),
        "head/bias": (8,),
    }
    assert set(run["state"]) == {"encoder/batch_norm_0/mean", "encoder/batch_norm_0/variance"}
    scaler = amp.scaler_state(run)._asdict()
    assert scaler.pop("inner")[0].count == 3
    counts = {"total_skipped": 1, "good_steps": 1, "bad_steps": 0, "stuck_steps": 0}
    assert scaler == {"scale": 2**10, "skipped": False, **counts}
    *_, last = small_run.history(run, 4)
    assert last["opt_state"].scale == undisturbed[-1]["opt_state"].scale
    for name, weight in undisturbed[-1]["params"].items():
        np.testing.assert_allclose(last["params"][name], weight, atol=2e-3)
