import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expect import explained, same_bits

import amp
from amp.graph import layers, ops

KEY = jax.random.key(0)
X = np.sin(np.arange(32, dtype=np.float32)).reshape(4, 8)


@amp.model
def net(x):
    """A docstring."""
    return layers.linear(layers.batch_norm(x), 3, name="head")


@pytest.fixture(scope="module")
def variables():
    return jax.jit(net.init)(KEY, X)


def test_a_keyword_overrides_the_policy():
    assert (net.policy, net.__name__, net.__doc__) == (amp.Policy(), "net", "A docstring.")
    policy = amp.Policy(dtype="float16", level="O2", deny=["exp"])
    wanted = amp.Policy(dtype="float16", deny=["exp"], fuse=False)
    for decorate in (amp.model, amp.autocast):
        assert decorate(jnp.sum, policy=policy, level="O1", fuse=False).policy == wanted
        assert decorate(policy=policy, level="O1", fuse=False)(jnp.sum).policy == wanted


def test_init_graph_and_report_need_only_shapes(variables):
    shape = jax.ShapeDtypeStruct((2**20, 8), jnp.float32)
    assert same_bits(jax.jit(lambda: net.init(KEY, shape))(), variables)
    assert "f32[8,3] = param head/weight init=xavier_uniform()" in str(net.graph(shape))
    assert "100.0% of matmul FLOPs in half" in str(net.report(shape))


def test_parameters_fit_every_precision_and_batch_size(variables):
    for options in ({"level": "O0"}, {"dtype": "float16", "level": "O2"}):
        y, state = jax.eval_shape(amp.model(net, **options).apply, *variables, X[:2])
        assert (y.shape, y.dtype, state.keys()) == ((2, 3), jnp.float32, variables[1].keys())


@pytest.mark.parametrize("level", ["O0", "O1"])
def test_a_second_eager_call_compiles_nothing(variables, level, caplog):
    model = amp.model(net, level=level)
    first = model.apply(*variables, X)
    with jax.log_compiles():
        assert same_bits(model.apply(*variables, X), first)
    assert "Compiling" not in caplog.text


def test_arguments_may_be_pytrees_keywords_and_python_values():
    @amp.model
    def nested(batch, depth, *, act):
        h = batch["x"]
        for _ in range(depth):
            h = layers.linear(h, 8, act=act)
        return {"h": h, "act": act}

    params, state = nested.init(KEY, {"x": X}, 2, act="relu")
    out, _ = nested.apply(params, state, {"x": X}, 2, act="relu")
    assert (len(params), out["act"], out["h"].min()) == (4, "relu", 0)


def test_a_function_that_names_training_or_key_is_given_them():
    @amp.model
    def flags(training, key):
        return training, layers.is_training(), jax.random.key_data(key)

    (*seen, data), _ = flags.apply({}, {}, key=KEY, training=False)
    assert (seen, data.tolist()) == ([False, False], jax.random.key_data(KEY).tolist())
    assert flags.apply({}, {}, False, key=KEY)[0][:2] == (False, False)


def test_a_missing_or_misshapen_parameter(variables):
    params, state = variables
    renamed = {name.replace("head/weight", "head/weights"): value for name, value in params.items()}
    with explained(ValueError, "no 'head/weight'; the nearest is 'head/weights'", "layers.linear(", "init"):
        net.apply(renamed, state, X)
    with explained(ValueError, "`state` has no 'batch_norm_0/mean'", "layers.batch_norm(", "init"):
        net.apply(params, {}, X)
    with explained(
        ValueError, "has shape (8,), but this input needs (5,)", "layers.batch_norm(", "feature sizes"
    ):
        net.apply(params, state, X[:, :5])


def test_a_wrong_shape_points_into_the_function():
    with explained(ValueError, "cannot multiply shapes (4, 8) and (4, 8)", "ops.matmul(x, x)", "[..., k, n]"):
        jax.jit(amp.autocast(lambda x: ops.matmul(x, x)))(X)


@pytest.mark.parametrize("decorate", [amp.model, amp.autocast])
@pytest.mark.parametrize(
    ("error", "options", "cause", "fix"),
    [
        (ValueError, {"dtype": "bfloat"}, "Did you mean 'bfloat16'?", '"bfloat16"'),
        (ValueError, {"deny": ["sofmax"]}, "Did you mean 'softmax'?", "an op name"),
        (ValueError, {"allow": ["exp"], "policy": amp.Policy(deny=["exp"])}, "in both", "remove it"),
        (TypeError, {"dtpye": "float16"}, "Did you mean 'dtype'?", "allow, deny"),
        (TypeError, {"policy": "O2"}, "policy is 'O2'", "amp.Policy"),
    ],
)
def test_bad_options_fail_at_the_decorator(decorate, error, options, cause, fix):
    with explained(error, cause, "decorate(**options)", fix):
        decorate(**options)


def test_misuse(variables):
    with explained(TypeError, "needs a function, not 'float16'", "amp.model(", "options are keywords"):
        amp.model("float16")
    with explained(TypeError, "without its parameters", "net(X)", "net.init"):
        net(X)
    with explained(TypeError, "not a JAX random key", "net.init(X)", "jax.random.key(0)"):
        net.init(X)
    with explained(TypeError, "`state` is a ndarray", "net.apply(", "both results of init"):
        net.apply(variables[0], X)
    with explained(TypeError, "training flag is a traced array", "layers.batch_norm(", "static_argnames"):
        jax.jit(net.apply)(*variables, X, training=False)
