"""`on_parts` on four devices, with a kernel in plain JAX that notes the shapes that it is given."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cudnn_stand_in import cuda_path_on_the_cpu
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding
from mixed import distance, normal
from sharded import collectives, on_the_cpu

from amp.graph._kernels.split import PEAK, on_parts

pytestmark = pytest.mark.kernels

OPERANDS = ("batch", "tokens", None), (None, "columns"), ("batch", "tokens", "columns"), ()
RESULTS = ("batch", "tokens", "columns"), ("columns",), ("batch", "tokens", None), ()
DATA, COLUMNS = P("data"), P(None, "model")


@pytest.fixture(autouse=True, scope="module")
def cuda_path():
    with cuda_path_on_the_cpu(), on_the_cpu():
        yield


def plain(x, weight, factor, scale):
    """A product, and its sums over the rows, over the columns, and over both."""
    y = scale * factor * jnp.tanh(x @ weight)
    return [y, y.sum((0, 1)), y @ weight.T, y.sum()]


def watched(count=4):
    seen = set()

    def native(*arrays):
        seen.add((*arrays[0].shape[:2], arrays[1].shape[1]))
        return plain(*arrays)[:count]

    return on_parts(native, lambda *xs: [0 * x for x in plain(*xs)[:count]], OPERANDS, RESULTS[:count]), seen


def arrays(columns=32):
    return [normal(0, 4, 16, 8), normal(1, 8, columns), 2 + normal(2, 1, 16, 1), np.float32(0.5)]


def mesh_of(*shape, kind=AxisType.Auto):
    names = ("data", "model", "other")[: len(shape)]
    return Mesh(np.reshape(jax.devices("cpu"), shape), names, axis_types=(kind,) * len(shape))


def placed(given, mesh, *specs):
    return jax.device_put(given, [NamedSharding(mesh, spec) for spec in (*specs, P(), P())])


def moved(fn, given, wanted):
    """The shapes of what is gathered or exchanged, once the results are checked."""
    program = jax.jit(fn).lower(*given).compile()
    assert distance(program(*given), wanted) < 1e-5
    kinds = ("all-gather", "all-to-all", "collective-permute")
    return [shape for kind in kinds for _, shape in collectives(program.as_text(), kind)]


@contextlib.contextmanager
def without_shardy():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        yield
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


# The mesh, how the rows and the weight are split, what a device gets, and whether the weight is gathered.
SPLITS = {
    "data": ((4, 1), DATA, P(), (1, 16, 32), False),
    "tensor": ((2, 2), DATA, COLUMNS, (2, 16, 16), False),
    "sequence": ((2, 2), P("model", "data"), P(), (2, 8, 32), False),
    "fully sharded by row": ((4, 1), DATA, DATA, (1, 16, 32), True),
    "fully sharded by column": ((4, 1), DATA, P(None, "data"), (1, 16, 32), True),
    "fully sharded and tensor": ((2, 2), DATA, P("data", "model"), (2, 16, 16), True),
    "nothing": ((2, 2), P(), P(), (4, 16, 32), False),
}


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, "automatic") for name in SPLITS),
        *((name, way) for name in ("tensor", "fully sharded by column") for way in ("explicit", "GSPMD")),
    ],
)
def test_each_device_runs_its_own_part(name, way):
    (shape, rows, weight, local, gathers), (fn, seen), wanted = SPLITS[name], watched(), plain(*arrays())
    mesh = mesh_of(*shape, kind=AxisType.Explicit if way == "explicit" else AxisType.Auto)
    with jax.set_mesh(mesh), without_shardy() if way == "GSPMD" else contextlib.nullcontext():
        shapes = moved(fn, placed(arrays(), mesh, rows, weight), wanted)
    assert seen == {local}
    assert [np.prod(shape) for shape in shapes if len(shape) > 1] == [8 * local[2]] * gathers


@pytest.mark.parametrize(
    ("shape", "manual", "local"),
    [
        ((2, 2), {"data"}, (2, 16, 16)),
        ((2, 2), {"model"}, (2, 16, 16)),
        ((2, 2), {"data", "model"}, (2, 16, 16)),
        ((4, 1), {"data"}, (1, 16, 32)),
        ((2, 2, 1), {"other"}, (2, 16, 32)),  # A sum cannot name only some of the devices.
    ],
)
def test_shard_map(shape, manual, local):
    (fn, seen), mesh = watched(), mesh_of(*shape)
    data, model = (axis if axis in manual else None for axis in ("data", "model"))

    def body(*given):
        pairs = zip(fn(*given), ((), (data,), (model,), (data, model)), strict=True)
        return [jax.lax.psum(x, tuple(filter(None, axes))) for x, axes in pairs]

    specs = (P(data), P(None, model), P(), P()), [P(data, None, model), P(model), P(data), P()]
    mapped = jax.shard_map(body, mesh=mesh, in_specs=specs[0], out_specs=specs[1], axis_names=manual)
    shapes = moved(mapped, placed(arrays(), mesh, DATA, COLUMNS), plain(*arrays()))
    assert seen == {local}
    assert not shapes or "other" in manual


@pytest.mark.parametrize(("columns", "local"), [(32, 8), (16, 8), (24, 24), (12, 3)])
def test_a_half_arrays_rows_stay_aligned(columns, local):
    (fn, seen), given = watched(1), [x.astype(np.float16) for x in arrays(columns)]
    jax.jit(fn).lower(*placed(given, mesh_of(1, 4), P(), COLUMNS)).compile()
    assert seen == {(4, 16, local)}


@pytest.mark.parametrize("largest", [7.0, np.nan])
@pytest.mark.parametrize("manual", [set(), {"data"}])
def test_a_peak_is_the_largest_of_all_devices(largest, manual):
    def peak(x):
        return [jnp.max(jax.lax.bitcast_convert_type(jnp.abs(x), PEAK))]

    def fn(x):
        (bits,) = on_parts(peak, lambda x: [0 * peak(x)[0]], [("rows", "columns")], [()])(x)
        return jax.lax.bitcast_convert_type(bits, np.float32)[None]

    x, mesh = np.ones((4, 16), np.float32), mesh_of(2, 2)
    x[3, 15] = -largest
    with jax.set_mesh(mesh):
        fn = jax.shard_map(fn, in_specs=DATA, out_specs=DATA, axis_names=manual) if manual else fn
        got = jax.jit(fn)(jax.device_put(x, P("data", "model")))
    np.testing.assert_array_equal(got, [1, largest] if manual else [largest])


def test_half_parts_are_summed_in_fp32():
    fn = on_parts(*[lambda x: [x.sum(0)]] * 2, [("rows", None)], [(None,)])
    x = jax.device_put(np.float16([[6e4], [6e4], [-6e4], [-5e4]]), NamedSharding(mesh_of(4, 1), DATA))
    assert jax.jit(fn)(x)[0] == np.asarray(x, np.float32).sum()


@pytest.mark.parametrize(
    ("axes", "count", "rows"),
    [
        ([(0, None, None, None)], 1, 6),
        ([(None, None, 0, None)], 1, 6),
        ([(0, None, None, None)], 4, 2),
        ([(0, 0, None, None)], 1, 2),
        ([(0, None, None, None), (None, None, 0, None)], 1, 18),
        ([(0, None, None, None), (None, 0, None, 0)], 1, 6),
        ([(0, None, 0, None), (0, None, None, None)], 4, 2),
    ],
)
def test_vmap_folds_into_the_rows_or_loops(axes, count, rows):
    (fn, seen), given, specs = watched(count), arrays(), [DATA, COLUMNS, P(), P()]

    def wanted(*given):
        return plain(*given)[:count]

    for level in axes:
        fn, wanted = jax.vmap(fn, level), jax.vmap(wanted, level)
        for i in (i for i, axis in enumerate(level) if axis == 0):
            given[i], specs[i] = np.stack([given[i], -given[i], 2 * given[i]]), P(None, *specs[i])
    on_devices = jax.device_put(given, [NamedSharding(mesh_of(2, 2), spec) for spec in specs])
    assert not moved(fn, on_devices, jax.jit(wanted)(*given))
    assert seen == {(rows, 16, 16)}


def test_a_mapped_axis_is_split_too():
    (fn, seen), (x, *rest), axes = watched(), arrays(), (0, None, None, None)
    given = [np.stack([x, -x, 2 * x, 3 * x]), *rest]
    assert not moved(
        jax.vmap(fn, axes), placed(given, mesh_of(4, 1), DATA, P()), jax.vmap(plain, axes)(*given)
    )
    assert seen == {(4, 16, 32)}
