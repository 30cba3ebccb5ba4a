"""`ampgraph bench`, as a user runs it. No test depends on how long a step takes."""

import functools
import json
from pathlib import Path

import bench_targets
import jax
import numpy as np
import pytest
from command import ampgraph, attempt
from rich.console import Console
from stock_models import import_nnx

import amp
from amp._bench import bench, race, step, table
from amp._bench.memory import is_out_of_memory
from amp.graph._device import Device, default_device

ROOT = Path(__file__).parents[2]
QUICK = "--rounds 2 --seconds 0"
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9.00GiB."
ON_CPU = pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes a run on a CPU")


def run(name, flags=""):
    return json.loads(ampgraph(f"bench bench_targets:{name} {QUICK} -f json {flags}"))


@functools.cache
def document(name, flags=""):
    return run(name, flags)


def rows(found):
    return {row["name"]: row for row in found["contenders"]}


def says(found, words):
    return any(words in note for note in found["notes"])


def text(found):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(table.sheet(found))
    return capture.get()


def error_of(got, wanted):
    return np.linalg.norm(np.float64(got) - np.float64(wanted)) / np.linalg.norm(np.float64(wanted))


class Gpu(Device):
    platform = "gpu"


def pretend(monkeypatch, name, capability):
    monkeypatch.setattr(bench, "_device", lambda _: Gpu(name, capability))
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE")


@ON_CPU
def test_the_figures_are_those_of_the_decorator():
    found, (loss, args) = document("real"), bench_targets.real()
    assert list(rows(found)) == ["fp32", "O1 bfloat16", "O2 bfloat16"]
    assert (found["backward"], found["wrt"], found["random_inputs"]) == (True, ["w"], [])
    fp32, *others = found["contenders"]
    wanted = jax.jit(jax.value_and_grad(loss))(*args)
    for row in others:
        got = jax.jit(jax.value_and_grad(amp.autocast(loss, level=row["policy"]["level"])))(*args)
        assert row["output_error"] == pytest.approx(error_of(got[0], wanted[0]), abs=2e-7)
        assert row["gradient_error"] == pytest.approx(error_of(got[1], wanted[1]), rel=1e-3)
        assert (row["ms"], row["spread_ms"]) == amp.timing.summary(row["turns_ms"])
        assert row["speedup"] == fp32["ms"] / row["ms"]
        assert row["memory_bytes"] > 3 * args[0].nbytes  # Two arguments and a gradient.


@ON_CPU
def test_the_table_has_the_misses_and_owns_up_to_random_inputs_and_a_cpu():
    code, out, err = attempt(f"bench bench_targets:attention {QUICK} --level O1")
    assert code == 0 and "compiling O1 bfloat16" in err and "compiling" not in out
    for words in ("±", "speed-up", "memory", "KiB", "output error", "missed fusion", "needs a Hopper GPU"):
        assert words in out
    for words in ("the times show no gain", "Random inputs", "FP8 was not run", "--backward adds"):
        assert words in out
    assert "gradient error" not in out


def test_json_follows_its_schema_and_version_1_still_reads():
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads((ROOT / "docs" / "bench.schema.json").read_text())
    old, new = json.loads((ROOT / "tests" / "fixtures" / "bench-v1.json").read_text()), document("real")
    for found in (old, new):
        jsonschema.validate(found, schema)
    assert old.keys() <= new.keys() == schema["properties"].keys()
    fields = schema["$defs"]["contender"]["properties"].keys()
    assert old["contenders"][0].keys() <= new["contenders"][0].keys() == fields
    assert "O2 float16" in text(old)


def test_the_suffix_of_the_output_picks_json_and_a_seed_repeats(tmp_path):
    ampgraph(f"bench bench_targets:shapes {QUICK} --level O1 --no-backward -o", tmp_path / "b.json")
    saved = json.loads((tmp_path / "b.json").read_text())
    again, other = (run("shapes", f"--level O1 --no-backward --seed {seed}") for seed in (0, 1))
    errors = [found["contenders"][1]["output_error"] for found in (saved, again, other)]
    assert errors[0] == errors[1] != errors[2] and not saved["backward"]


def test_a_decorated_target_keeps_its_options_and_its_fp32_is_fp32():
    fp32, mixed, *others = document("decorated", "--level O2")["contenders"]
    assert [row["name"] for row in others] == ["O2 float8"] * default_device().has_float8
    assert (mixed["name"], mixed["policy"]["deny"]) == ("O2 float16", ["tanh"])
    assert fp32["half_flops_share"] == 0 and mixed["half_flops_share"] == 1


def test_a_decorator_inside_the_target_is_switched_off():
    found = document("nested", "--level O1")
    assert found["contenders"][0]["half_flops_share"] == 0 and says(found, "switched off")
    assert found["contenders"][1]["gradient_error"] == rows(document("real"))["O1 bfloat16"]["gradient_error"]


@pytest.mark.parametrize(
    ("name", "flags", "wrt"),
    [
        ("built", "-i 'i32[16]' 'i32[16]'", ["params"]),
        ("nnx_module", "", ["dense", "norm"]),
        ("nnx_state", "", ["params"]),
        ("equinox_module", "", ["model"]),
        ("linen_module", "--backward", ["variables"]),
        ("shapes", "--wrt x", ["x"]),
    ],
)
def test_models_of_every_kind_run_from_shapes_alone(name, flags, wrt):
    if "nnx" in name:
        import_nnx()
    found = document(name, f"--level O2 {flags}")
    mixed = found["contenders"][1]
    assert found["wrt"] == wrt and says(found, "Random inputs")
    assert mixed["status"] == "ok" and 0 < mixed["gradient_error"] < 0.03


def test_a_model_takes_its_parameters_from_a_file(tmp_path):
    tokens = np.zeros(16, np.int32)
    params, _ = jax.eval_shape(bench_targets.built.init, jax.random.key(0), tokens, tokens)
    np.savez(tmp_path / "p.npz", **{name: np.full(x.shape, np.nan, "f") for name, x in params.items()})
    found = run("built", f"--level O1 --no-backward -i 'i32[16]' 'i32[16]' --params {tmp_path / 'p.npz'}")
    wanted = [("not finite", None)] * 2 + [("skipped", None)] * default_device().has_float8
    assert [(row["status"], row["speedup"]) for row in found["contenders"]] == wanted
    assert says(found, "fp32 itself is not finite") and not says(found, "fresh")


def test_integer_results_are_compared_by_the_share_that_changes():
    found = document("tokens", "--level O2")
    assert 0 < found["contenders"][1]["changed_share"] < 0.05 and "integers changed" in text(found)
    built = document("built_tokens", "--level O2 -i 'f32[16,16]'")
    assert built["contenders"][1]["status"] == "ok" and built["random_inputs"][0]["name"] == "x"


def test_wrong_tokens_show_beside_a_float_and_beside_many_right_integers():
    row = document("wrong_tokens", "--level O1 --dtype float16")["contenders"][1]
    fn, args = bench_targets.wrong_tokens()
    changed = np.mean(amp.autocast(fn, dtype="float16")(*args)[0] != fn(*args)[0])
    assert row["changed_share"] == changed > 0.9 and row["output_error"] == 0


@pytest.mark.parametrize("name", ["wrong_tokens", "only_wrong_tokens"])
def test_many_changed_integers_are_inaccurate(name):
    found = document(name, "--level O1 --dtype float16")
    assert "inaccurate" in text(found) and says(found, "far from fp32")
    assert "inaccurate" not in text(document("tokens", "--level O2"))


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("training_step", "takes a gradient itself"),
        ("without_gradient", "there is no gradient"),
        ("placeholders", "x holds one number"),
        ("placeholders", "closes over 1.0 MiB"),
    ],
)
def test_what_runs_only_forward_says_so(name, note):
    found = document(name, "--level O1")
    assert not found["backward"] and says(found, note) and found["contenders"][1]["status"] == "ok"


def test_running_twice_with_one_key_is_no_reuse_to_bench_or_check():
    with jax.debug_key_reuse(True):
        wanted = ["ok", "ok"] + ["skipped"] * default_device().has_float8
        assert [row["status"] for row in run("dropout", "--level O1")["contenders"]] == wanted
        fn, args = bench_targets.dropout()
        assert amp.check(fn, *args).ok
        assert jax.random.bits(args[2]).shape == ()  # The caller's key is still fresh.


def test_a_sharded_step_moves_nothing_between_devices(monkeypatch):
    turn = amp.timing.turn

    def guarded(*args):
        with jax.transfer_guard("disallow"):
            return turn(*args)

    monkeypatch.setattr(amp.timing, "turn", guarded)
    found = run("sharded", "--level O1")
    assert found["device"]["count"] == 4 and found["contenders"][1]["status"] == "ok"


def test_float16_gradients_are_scaled_and_unscaled():
    found, fixed = (run("faint", f"--level O2 --dtype float16 {flag}") for flag in ("", "--loss-scale 1"))
    assert found["contenders"][1]["loss_scale"] > 2**16 and found["contenders"][1]["gradient_error"] < 2e-3
    assert fixed["contenders"][1]["gradient_error"] > 0.5 and "inaccurate" in text(fixed)


def test_an_overflow_has_no_speed_up():
    found = document("overflowing", "--level O2 --dtype float16")
    assert [row["status"] for row in found["contenders"]] == ["ok", "not finite"]
    assert found["contenders"][1]["speedup"] is None and says(found, "`ampgraph check`")


def failing(monkeypatch, method, calls, message=OUT_OF_MEMORY):
    """Those calls of a step's method raise, counting from 0."""
    real, count = getattr(step.Step, method), iter(range(1000))

    def fake(*args, **kwargs):
        if next(count) in calls:
            raise jax.errors.JaxRuntimeError(message)
        return real(*args, **kwargs)

    monkeypatch.setattr(step.Step, method, fake)


@ON_CPU
@pytest.mark.parametrize(("method", "call"), [("__init__", 1), ("run", 1), ("turn", 4)])
def test_the_others_go_on_when_one_does_not_fit(monkeypatch, method, call):
    failing(monkeypatch, method, [call])
    found = run("real", "--no-backward")
    assert [row["status"] for row in found["contenders"]] == ["ok", "does not fit", "ok"]
    assert [len(row["turns_ms"]) for row in found["contenders"]] == [2, 0, 2]
    assert says(found, "9.00GiB") and found["contenders"][2]["speedup"] > 0


@ON_CPU
def test_without_fp32_the_others_have_times_but_no_comparison(monkeypatch):
    failing(monkeypatch, "run", [0])
    fp32, mixed = (found := run("real", "--level O1 --no-backward"))["contenders"]
    assert fp32["status"] == "does not fit" and fp32["memory_bytes"] > 0 and mixed["ms"] > 0
    assert (mixed["speedup"], mixed["output_error"], found["reference"]) == (None, None, None)
    assert "does not fit" in text(found)


@ON_CPU
def test_the_exit_code_is_1_if_one_fails_or_none_fits(monkeypatch):
    line = f"bench bench_targets:real {QUICK} --level O1 --no-backward"
    with monkeypatch.context() as patch:
        failing(patch, "run", [1], "INTERNAL: no such kernel")
        code, out, _ = attempt(line)
    assert code == 1 and "O1 bfloat16 failed: JaxRuntimeError: INTERNAL: no such kernel" in out
    monkeypatch.setattr(race, "host_memory", lambda: 1000)  # The system would kill the process.
    code, out, _ = attempt(line)
    assert code == 1 and "fp32 does not fit: it needs more than this machine's" in out


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (OUT_OF_MEMORY, True),
        ("INTERNAL: Failed to launch CUDA kernel: CUDA_ERROR_OUT_OF_MEMORY", True),
        ("UNKNOWN: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("INTERNAL: CUBLAS_STATUS_ALLOC_FAILED", True),
        ("RESOURCE_EXHAUSTED: Shared memory size limit exceeded", False),
        ("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered", False),
    ],
)
def test_a_lack_of_memory_is_told_from_other_failures(message, expected):
    assert is_out_of_memory(jax.errors.JaxRuntimeError(message)) == expected


@ON_CPU
def test_a_gpu_with_fp8_runs_it_and_measures_tf32_against_true_fp32(monkeypatch):
    pretend(monkeypatch, "L4", (8, 9))
    found = run("two_layers", "--level O2 --float8-min-size 16")
    assert list(rows(found)) == ["fp32", "O2 bfloat16", "O2 float8"]
    errors = [row["gradient_error"] for row in found["contenders"]]
    assert errors[0] < 1e-6 < errors[1] < errors[2] and (found["tf32"], found["reference"]) == (True, "exact")
    assert "fp32 (TF32)" in text(found) and not says(found, "CPU")


@ON_CPU
def test_a_gpu_short_of_memory_drops_the_exact_reference_and_the_queue(monkeypatch):
    pretend(monkeypatch, "L4", (8, 9))
    failing(monkeypatch, "run", [0])
    failing(monkeypatch, "_turn", [0])
    found = run("shapes", "--level O1 --no-backward")
    assert [row["status"] for row in found["contenders"]] == ["ok", "ok", "skipped"]  # A head takes no FP8.
    assert found["reference"] == "rounded" and says(found, "rounded products")


@ON_CPU
def test_a_gpu_without_bfloat16_runs_float16(monkeypatch):
    pretend(monkeypatch, "T4", (7, 5))
    found = run("shapes", "--level O1")
    assert list(rows(found)) == ["fp32", "O1 float16"] and found["contenders"][1]["loss_scale"] > 1
    assert not found["tf32"] and says(found, "no bfloat16")


@ON_CPU
def test_naming_a_device_does_not_make_up_fp8_hardware():
    found = run("shapes", "--level O1 --no-backward --dtype float8 --device H100")
    assert list(rows(found)) == ["fp32", "O1 bfloat16"] and says(found, "chosen for H100")


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_a_gpu_really_runs_out_of_memory_and_goes_on(tmp_path):
    (tmp_path / "m.py").write_text("def f(w, x):\n    return x @ w\n")
    code, out, _ = attempt(
        f"bench {tmp_path / 'm.py'}:f {QUICK} -f json -i 'f32[64,500000]' 'f32[500000,64]'"
    )
    assert code == 1 and json.loads(out)["contenders"][0]["status"] == "does not fit"
    assert all(row["ms"] > 0 for row in run("real")["contenders"][:3])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("real --rounds 1", "so that there is a spread"),
        ("real --seconds nan", "--seconds is nan"),
        ("real --loss-scale 0", "above 0"),
        ("real --level O0", "always runs"),
        ("real --wrt w --no-backward", "leave one of them out"),
        ("real --wrt weights", "give --wrt some of: w, x"),
        ("real -o out.html", "--format table or json"),
        ("without_gradient --backward", "use --no-backward"),
        ("tokens --backward", "no result holds floats"),
        ("reads_a_value", "only shapes were given"),
        pytest.param("loss -i 'f32[4000000,4000000]' 'f32[8,4000000]'", "do not fit", marks=ON_CPU),
    ],
)
def test_mistakes_are_explained(line, message):
    code, out, err = attempt(f"bench bench_targets:{line}")
    assert (code, out) == (2, "") and message in err and "Fix: " in err
