"""Facts about classes of ATen op, in one table. None is a tolerance, and none names a bug."""

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any

import torch

from opmatrix_kernels.numbers.formats import Format, format_of
from opmatrix_kernels.private import OpOverload, schema_of


class Kind(Enum):
    ALLOCATES = auto()  # gives memory, and no values
    MOVES = auto()  # copies, converts or selects values
    STAYS = auto()  # a view or a move that leaves each element in its place, or fills them all
    RESTRIDES = auto()  # addresses its input's storage, so that a layout has a meaning
    INDEXES = auto()  # moves them by index or by mask
    OVERWRITES = auto()  # writes by index. With a repeated index, any of the writes may win.
    DECIDES = auto()  # compares, and gives truth values or counts
    PICKS = auto()  # gives an extreme of its inputs, which was rounded before
    SELECTS = auto()  # also gives where that lies. Of tied elements, any will do.
    RANKS = auto()  # selects several, so each once
    POINTWISE = auto()
    BASIC = auto()  # pointwise, and exact or correctly rounded. The others are approximated.
    SCALES = auto()  # pointwise, and a sum of terms that are products
    SUMS = auto()  # a plain reduction, which is one step of a larger formula
    MULTIPLIES = auto()  # matrices
    NESTS = auto()  # multiplies them along one axis, and the result along another
    HIDES_PRODUCTS = auto()  # multiplies matrices on the way
    TRANSFORMS = auto()  # by FFT, which mixes all the elements of a signal
    FACTORISES = auto()  # which mixes all the elements of a matrix
    QUANTISES = auto()  # rounds to a format of few bits, which the oracle does too
    INTERPOLATES = auto()  # with weights that it computes, and that add up to 1
    LOCATES = auto()  # finds where its inputs lie, in an image or among bins
    BINS = auto()  # locates them among bins, which are the axes of its result
    LEAVES_GAPS = auto()  # its later results are a workspace, of which it writes only a part
    SOFTMAX = auto()
    COMPOUNDS = auto()  # may multiply many factors, so its elements differ vastly in size
    RESAMPLES = auto()  # takes the nearest element, by a scale
    RAMPS = auto()  # makes evenly spaced numbers
    HINGES = auto()  # takes its slope from a comparison of values that it has computed
    KINKS = auto()  # pointwise, with a slope that jumps
    MARGINS = auto()  # adds up differences, each cut off at zero
    SEEDED = auto()  # it may draw random numbers
    CASTS = auto()  # moves each value as it is, perhaps to another dtype
    FILLS = auto()  # takes a shape from its first operand, and no value
    TAME = auto()  # gives nothing much larger than its operands, and no NaN of its own
    SATURATES = auto()  # gives for a large operand what it gives for an infinite one
    RESCALES = auto()  # with a scalar, it multiplies each element alike
    GUARDS = auto()  # a small scalar keeps its result from zero
    COUNTS = auto()  # makes positions or counts
    PERIODIC = auto()  # the absolute error of its operand matters, not the relative one
    OPTIMIZES = auto()  # a whole optimizer step, on lists of tensors


# They give no value that was not there before, so they have nothing to round.
EXACT = frozenset({Kind.ALLOCATES, Kind.MOVES, Kind.INDEXES, Kind.DECIDES})
UNROUNDED = EXACT | {Kind.PICKS, Kind.SELECTS}
MULTIPLYING = frozenset({Kind.MULTIPLIES, Kind.HIDES_PRODUCTS})
# A slight change of an input may change their results, or their gradients, by a jump.
JUMPING = frozenset({Kind.DECIDES, Kind.PICKS, Kind.SELECTS, Kind.LOCATES, Kind.RESAMPLES})

# By name, without the underscore of an in-place form.
_TABLE = {
    Kind.ALLOCATES: "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    Kind.MOVES: """
        clone copy _to_copy lift_fresh_copy _local_scalar_dense _unsafe_view fill zero zeros ones
        full zeros_like ones_like full_like eye new_zeros new_ones new_full scalar_tensor
        masked_fill where cat stack flip roll rot90 repeat tril triu diag_embed constant_pad_nd
        pixel_shuffle pixel_unshuffle channel_shuffle block_diag slice_scatter select_scatter
        diagonal_scatter as_strided_scatter convert_element_type copy_to collapse reshape rev
    """,
    Kind.STAYS: """
        alias detach lift_fresh lift_fresh_copy _to_copy copy fill zero scalar_tensor empty_like
        zeros_like ones_like full_like
    """,
    Kind.RESTRIDES: "as_strided as_strided_copy as_strided_scatter resize resize_as",
    Kind.INDEXES: """
        index index_select index_fill gather take embedding masked_select masked_scatter
    """,
    Kind.OVERWRITES: """
        scatter index_put _index_put_impl _unsafe_index_put index_copy put max_unpool2d max_unpool3d
    """,
    Kind.DECIDES: """
        eq ne lt le gt ge equal isnan isinf isposinf isneginf signbit logical_and logical_or
        logical_xor logical_not all any bitwise_and bitwise_or bitwise_xor bitwise_not nonzero
        count_nonzero
    """,
    Kind.PICKS: "amax amin aminmax max min maximum minimum fmax fmin",
    Kind.SELECTS: """
        max min argmax argmin topk sort kthvalue median nanmedian mode cummax cummin
        max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
        fractional_max_pool2d fractional_max_pool3d
    """,
    Kind.RANKS: "topk sort",
    # Those that ATen does not tag.
    Kind.POINTWISE: """
        hardswish hardswish_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward
        elu_backward softplus_backward mish_backward log_sigmoid_forward log_sigmoid_backward
        hardshrink_backward softshrink_backward _prelu_kernel _prelu_kernel_backward floor_divide
        rsub polar complex
    """,
    Kind.BASIC: """
        add sub rsub mul div neg abs sqrt reciprocal floor ceil round trunc frac floor_divide fmod
        remainder sign sgn copysign nextafter heaviside frexp nan_to_num clamp clamp_min clamp_max
        relu relu6 hardtanh threshold hardshrink softshrink leaky_relu _prelu_kernel complex
        hardtanh_backward threshold_backward hardshrink_backward softshrink_backward
        leaky_relu_backward
    """,
    Kind.SCALES: "add sub rsub addcmul addcdiv lerp",
    Kind.SUMS: "sum mean",
    Kind.NESTS: "_trilinear",
    Kind.HIDES_PRODUCTS: """
        convolution_backward _euclidean_dist linalg_matrix_exp linalg_pinv sparse_sampled_addmm
        linalg_householder_product
    """,
    Kind.TRANSFORMS: "_fft_r2c _fft_c2r _fft_c2c",
    Kind.FACTORISES: """
        linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_cholesky_ex cholesky cholesky_solve
        cholesky_inverse linalg_ldl_factor_ex linalg_ldl_solve linalg_qr geqrf ormqr
        linalg_householder_product _linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_lstsq
        _linalg_solve_ex linalg_inv_ex linalg_pinv linalg_matrix_exp
    """,
    Kind.QUANTISES: "quantize encode",
    Kind.INTERPOLATES: """
        upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa upsample_linear1d_backward
        upsample_bilinear2d_backward upsample_trilinear3d_backward upsample_bicubic2d_backward
        _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward
    """,
    Kind.LOCATES: """
        grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward histc
        histogram cudnn_grid_sampler cudnn_grid_sampler_backward fractional_max_pool2d
        fractional_max_pool3d _histogramdd_from_bin_cts _histogramdd_from_bin_tensors
    """,
    Kind.BINS: "histc histogram _histogramdd_from_bin_cts _histogramdd_from_bin_tensors",
    Kind.LEAVES_GAPS: "_ctc_loss",
    Kind.SOFTMAX: "_softmax _safe_softmax",
    Kind.COMPOUNDS: "prod cumprod logspace index_reduce scatter_reduce",
    Kind.RESAMPLES: " ".join(
        f"{name}{rank}d{way}"
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in (1, 2, 3)
        for way in ("", "_backward")
    ),
    Kind.RAMPS: "linspace arange",
    Kind.HINGES: """
        multi_margin_loss multilabel_margin_loss_forward logit _cdist_forward _pdist_forward dist
        hardswish hardsigmoid
    """,
    Kind.KINKS: """
        relu relu6 leaky_relu _prelu_kernel threshold hardtanh hardswish hardsigmoid hardshrink
        softshrink clamp clamp_min clamp_max maximum minimum abs
    """,
    Kind.MARGINS: "multi_margin_loss multilabel_margin_loss_forward",
    Kind.CASTS: "copy _to_copy clone",
    Kind.FILLS: """
        fill zero copy normal uniform empty_like zeros_like ones_like full_like rand_like randn_like
        new_empty new_empty_strided new_zeros new_ones new_full
    """,
    Kind.TAME: "abs neg relu threshold_backward tanh sigmoid",
    Kind.SATURATES: "tanh sigmoid erf atan hardtanh hardsigmoid clamp clamp_min clamp_max",
    Kind.RESCALES: "mul div neg",
    Kind.GUARDS: "add clamp clamp_min maximum",
    Kind.COUNTS: "arange linspace cumsum sum",
    Kind.PERIODIC: "sin cos polar",
    Kind.OPTIMIZES: "_fused_adam _fused_adamw _fused_adagrad _fused_sgd",
}
# How many products go into each element of the result, given the arguments.
PRODUCTS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda a, b, *_: a.shape[-1]),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), lambda bias, a, b, *_: a.shape[-1]),
    "addbmm": lambda bias, a, b, *_: a.shape[0] * a.shape[-1],
    "_trilinear": lambda a, weight, *_: 4 * weight.numel(),
    "convolution": lambda x, weight, *rest: (
        # The fifth of the rest says whether it is transposed.
        math.prod(weight.shape[2:]) * weight.shape[0 if rest[4] else 1]
    ),
}
# Pointwise ops of two operands, in CUDA C++ on doubles. PyTorch's float64 kernels do the same.
FORMULAS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "atan2": "angle(a, b)",
    **{name: f"{name}(a, b)" for name in ("fmod", "hypot", "pow")},
}
_TAGS = {
    torch.Tag.pointwise: Kind.POINTWISE,
    torch.Tag.nondeterministic_seeded: Kind.SEEDED,
    torch.Tag.view_copy: Kind.MOVES,
}


@cache
def name_of(func: OpOverload) -> str:
    return str(func.overloadpacket.__name__).removesuffix("_")


@cache
def kinds_of(func: OpOverload) -> frozenset[Kind]:
    name = name_of(func)
    single = name.removeprefix("_foreach_")  # the same op, on lists of tensors
    kinds = {kind for kind, names in _TABLE.items() if single in names.split()}
    kinds |= {kind for tag, kind in _TAGS.items() if tag in func.tags}
    return frozenset(kinds | ({Kind.MULTIPLIES} if name in PRODUCTS else set()))


def makes_codes(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Format | None:
    """The format, if the call is a cast to one of 8 bits."""
    if name_of(func) != "_to_copy" or args[0].dtype is not torch.float64:
        return None
    format = format_of(kwargs.get("dtype") or torch.float64)
    return format if format.quantised else None


def named(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by their names in the schema, defaults included."""
    declared = schema_of(func).arguments
    given = dict(zip((one.name for one in declared), args, strict=False))
    return {one.name: one.default_value for one in declared} | given | kwargs
