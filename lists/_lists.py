"""The four lists, as data. Names are JAX primitives and the ops of `amp.graph.ops`."""

from typing import Literal, NamedTuple

ListName = Literal["allow", "deny", "infer", "clear"]


class Family(NamedTuple):
    """Ops that are on one list for one reason. A `pinned` op always gets the dtypes it was traced with."""

    list: ListName
    name: str
    reason: str
    ops: frozenset[str]
    pinned: bool = False


def _family(list_name: ListName, name: str, reason: str, ops: str, *, pinned: bool = False) -> Family:
    return Family(list_name, name, reason, frozenset(ops.split()), pinned)


# The families that the passes ask about have a name of their own.
FAMILIES: tuple[Family, ...] = (
    MATMULS := _family(
        "allow",
        "products",
        "matrix units multiply half operands fast and accumulate in fp32",
        "dot_general ragged_dot_general linear matmul attention",
    ),
    _family(
        "allow",
        "convolutions",
        "matrix units convolve half operands fast and accumulate in fp32",
        "conv_general_dilated conv2d conv2d_transpose",
    ),
    EXPONENTIALS := _family(
        "deny",
        "exponentials",
        "an exponential magnifies rounding and soon overflows",
        "exp exp2 expm1 exp2m1 sinh cosh",
    ),
    LOGARITHMS := _family(
        "deny",
        "logarithms",
        "a logarithm needs the small values that half flushes to zero",
        "log log2 log1p log2p1 asinh acosh atanh",
    ),
    POWERS := _family(
        "deny",
        "powers",
        "powers, roots and their derivatives leave half's range",
        "pow integer_pow square one_minus_square polynomial sqrt rsqrt cbrt",
    ),
    DIVISION := _family(
        "deny", "division", "a small divisor overflows the quotient or its derivative", "div rem"
    ),
    _family(
        "deny",
        "sums",
        "a long sum or product stalls or overflows in half",
        """reduce_sum reduce_prod reduce_window_sum cumsum cumprod cumlogsumexp add_any avg_pool2d
        dot cross""",
    ),
    _family(
        "deny",
        "lookups",
        "its gradient adds many values into one element",
        "gather embedding interpolate",
    ),
    SOFTMAX := _family(
        "deny",
        "softmax",
        "probabilities need fp32's range and an fp32 sum",
        "softmax log_softmax",
    ),
    _family(
        "deny",
        "norms",
        "statistics are long sums of squares, and epsilon vanishes in half",
        "batch_norm layer_norm group_norm instance_norm rms_norm",
    ),
    LOSSES := _family(
        "deny",
        "losses",
        "a loss and its targets need the small terms that half rounds away",
        "softmax_cross_entropy label_smooth",
    ),
    ANGLES := _family(
        "deny",
        "angles",
        "a periodic function needs every digit of its angle",
        "sin cos tan sinpi cospi tanpi",
    ),
    SPECIAL_FUNCTIONS := _family(
        "deny",
        "special functions",
        "it is steep or loses digits near its limits",
        """asin acos atan atan2 asinpi acospi atanpi atan2pi erf_inv lgamma digamma polygamma zeta igamma
        igammac igamma_grad_a regularized_incomplete_beta bessel_i0e bessel_i1e""",
    ),
    RANKINGS := _family(
        "deny",
        "rankings",
        "its gradient is gathered and summed",
        "sort top_k approx_top_k cummax cummin",
        pinned=True,
    ),
    LINEAR_ALGEBRA := _family(
        "deny",
        "linear algebra",
        "factorisations and transforms amplify rounding, and most have no half kernel",
        """cholesky cholesky_update custom_linear_solve eig eigh geqp3 geqrf hessenberg householder_product
        lu lu_pivots_to_permutation ormqr qr schur svd symmetric_product triangular_solve tridiagonal
        tridiagonal_solve fft""",
        pinned=True,
    ),
    _family(
        "deny",
        "accumulators",
        "it accumulates with a combiner that was traced for one dtype",
        """scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max reduce reduce_window
        select_and_scatter select_and_scatter_add select_and_gather_add""",
        pinned=True,
    ),
    COLLECTIVES := _family(
        "deny",
        "collectives",
        "sums across devices, forward or backward, keep their precision",
        """psum psum_invariant pmax pmin pvary preduced pbroadcast pbroadcast_dynamic ppermute psend precv
        all_gather all_gather_invariant all_gather_reduced all_to_all ragged_all_to_all reduce_scatter
        pmax_scatter pmin_scatter unreduced_psum unreduced_pmax unreduced_pmin unreduced_reduce_scatter
        reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p reshard
        all_gather_start all_gather_done all_gather_reduced_start all_to_all_start all_to_all_done
        pbroadcast_start pbroadcast_done ppermute_start ppermute_done psum_start psum_done
        psum_invariant_start unreduced_psum_start reduce_scatter_start reduce_scatter_done
        unreduced_reduce_scatter_start""",
        pinned=True,
    ),
    RANDOM_NUMBERS := _family(
        "deny",
        "random numbers",
        "another dtype would draw other numbers",
        """random_bits random_seed random_split random_fold_in random_wrap random_unwrap random_clone
        random_gamma random_gamma_grad random_poisson rng_bit_generator rng_uniform threefry2x32
        threefry4x32 philox2x32 philox4x32 iota_2x32_shape""",
        pinned=True,
    ),
    BIT_PATTERNS := _family(
        "deny",
        "bit patterns",
        "its meaning depends on the exact dtype",
        """bitcast_convert_type raw_bits nextafter reduce_precision complex real imag conj iota empty empty2
        zeros_like to_edtype from_edtype""",
        pinned=True,
    ),
    _family(
        "deny",
        "effects",
        "callbacks, refs and kernels see the dtypes that they were written for",
        """debug_callback debug_print io_callback pure_callback ffi_call pallas_call check inspect_sharding
        get swap addupdate new_ref empty_ref free_ref freeze accum_grad_in_ref run_state dce_sink device_put
        optimization_barrier layout_constraint relayout with_memory_space_constraint pin unpin tie stage
        new_box box_get box_set new_log log_extend log_read dynamic_update_slice_async_start
        dynamic_update_slice_async_done""",
        pinned=True,
    ),
    _family(
        "deny",
        "opaque calls",
        "its body was traced for one dtype and cannot be entered",
        """call_exported call_hi_primitive call_hi_primitive_linearized composite core_map create_linear
        cudnn_fusion custom_jvp_call_jaxpr custom_lin custom_partitioning custom_vmap_call linear_call
        mpmd_map program_order remat_opt unreachable xla_metadata_call xla_metadata_value""",
        pinned=True,
    ),
    _family(
        "deny",
        "kernels",
        "a hand-written kernel has chosen its dtypes",
        """dot_product_attention_fwd dot_product_attention_fwd_wrapper dot_product_attention_bwd
        dot_product_attention_bwd_wrapper dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
        dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper scaled_dot scaled_matmul
        scaled_matmul_wrapper get_global masked_load masked_swap reciprocal run_scoped dot_general_ext
        thunky.all_gather thunky.all_reduce thunky.all_to_all thunky.async_done thunky.async_start
        thunky.call_jax thunky.call_thunky_nested thunky.collective_group thunky.collective_permute
        thunky.cond thunky.copy thunky.custom_call thunky.inline_constant thunky.memset thunky.memzero
        thunky.ptx_kernel thunky.reduce_scatter thunky.while""",
        pinned=True,
    ),
    ARITHMETIC := _family(
        "infer",
        "arithmetic",
        "fp32 arithmetic between products is fused and nearly free",
        "add sub mul fma fmuladd bias_add dropout",
    ),
    ACTIVATIONS := _family(
        "infer",
        "activations",
        "it saturates or rounds in half, and is fused in fp32",
        "tanh logistic erf erfc prelu leaky_relu gelu silu sigmoid elu softplus",
    ),
    LAYOUT := _family(
        "clear",
        "layout",
        "moving data is exact in any dtype",
        """reshape transpose squeeze rev slice dynamic_slice dynamic_update_slice concatenate split stack
        unstack pad copy broadcast_in_dim broadcast_to tile convert_element_type stop_gradient name
        sharding_constraint""",
    ),
    _family(
        "clear",
        "selection",
        "choosing among values is exact in any dtype",
        """select_n max min clamp relu abs neg sign floor ceil round reduce_max reduce_min reduce_window_max
        reduce_window_min max_pool2d""",
    ),
    COMPARISONS := _family(
        "clear",
        "comparisons",
        "comparing is exact in any dtype",
        "eq ne lt le gt ge eq_to lt_to le_to is_finite argmax argmin",
    ),
)

UNKNOWN = Family("deny", "unknown", "no list knows this op", frozenset(), pinned=True)

# Nodes whose bodies are rewritten in their place.
CONTROL_FLOW = frozenset(
    {"jit", "scan", "while", "cond", "remat2", "shard_map", "custom_jvp_call", "custom_vjp_call"}
)

# The kinds of fusion, in the order in which they claim nodes. Each is a module of `amp._passes.fusions`.
FUSIONS = (
    *("attention", "float8-weights", "float8-mlp", "float8-projections", "float8", "cross-entropy", "mlp"),
    *("projections", "ragged_dot", "permutation", "lookup", "padding", "pick", "layer-norm", "variance"),
    *("norm", "pooling", "depthwise", "patches", "stem", "upsampling"),
)
# A precision rule, which reports list beside the fusions and `unfused` can switch off.
CENTRING = "centring"
# So is one MLP's kernel rounding the weights of the next.
HANDOVER = "handover"

# Ops whose result holds their operand's elements, rearranged or repeated.
RESHAPES = frozenset({"transpose", "reshape", "squeeze", "broadcast_in_dim"})
# With the other ops that neither drop an element nor change one.
VIEWS = RESHAPES | {"rev", "copy", "stop_gradient", "name", "pvary"}
# Ops that take a part of their operand.
PARTS = frozenset({"slice", "dynamic_slice", "split", "unstack"})

# JAX functions whose inner products are steps of a numerical method, not layers.
NUMERICAL_ROUTINES = frozenset(
    """solve _solve _cho_solve _solve_triangular inv lstsq _lstsq pinv _pinv expm expm_frechet sqrtm _sqrtm
    polar matrix_power det _det slogdet svd _svd eigh qr _qr polyfit _polyfit cov corrcoef""".split()  # noqa: SIM905
)

# JAX functions that turn a float into a place in a table by comparing it.
SEARCH_ROUTINES = frozenset({"searchsorted", "_searchsorted_impl", "_interp", "digitize"})

# Further names that select an op, so that one selector serves built and traced models.
ALIASES: dict[str, tuple[str, ...]] = {
    "dot_general": ("matmul",),
    "ragged_dot_general": ("matmul",),
    "linear": ("matmul", "dot_general"),
    "matmul": ("dot_general",),
    "attention": ("matmul", "dot_general"),
    "conv_general_dilated": ("conv",),
    "conv2d": ("conv", "conv_general_dilated"),
    "conv2d_transpose": ("conv", "conv_general_dilated"),
    "logistic": ("sigmoid",),
    "bias_add": ("add",),
}

_FAMILY_OF = {op: family for family in FAMILIES for op in family.ops}
OP_NAMES = frozenset(_FAMILY_OF).union(CONTROL_FLOW, *ALIASES.values())


def family_of(op: str) -> Family:
    """The family of an op. An op that is on no list keeps its traced dtypes."""
    return _FAMILY_OF.get(op, UNKNOWN)
