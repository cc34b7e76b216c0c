"""The fault that each input family exposes, for the parts that cannot import the families."""

# Each is its family's docstring, and a test keeps them equal.
DESCRIPTIONS = {
    "contributions": (
        "Many contributions to one element, by repeated indices or a large ratio: adds get lost."
    ),
    "every_input": "All 65,536 inputs of a unary op: a fault in any corner of its range.",
    "every_pair": (
        "All 2^32 pairs of a binary op, forward, on a GPU: a fault in any corner of its range."
    ),
    "flat": (
        "Long and flat: every term counts alike, so a total passes the dtype's largest number."
    ),
    "frozen": (
        "Some inputs need no gradient, as in fine-tuning: backward takes a short cut that is wrong."
    ),
    "halves": "Halves that cancel: a partial sum that was rounded is vast beside the total.",
    "huge": (
        "Batches past 65,535 and tensors past 2^31 elements: a grid limit, or an offset that wraps."
    ),
    "in_place": (
        "The in-place form, and `out=`: an input is read after it was written, or a result is not."
    ),
    "inference": "No gradient is wanted: the op takes another code path, with faults of its own.",
    "kernels": (
        "Draws that reach a kernel which no other case has, on a GPU: a fault in one of thousands."
    ),
    "large_mean": "A large mean: a variance taken as a difference of squares cancels to nothing.",
    "large_scale": (
        "Large values: an exponential or a square overflows, or a step goes through fp16."
    ),
    "layouts": (
        "Strided, offset, expanded and channels-last inputs and gradients: read as if contiguous."
    ),
    "long": (
        "Long reductions and scans, along each axis: the running sum is kept in the narrow dtype."
    ),
    "long_and_wide": (
        "A long sum beside a wide axis, or a wide window: another kernel runs, and its sums stall."
    ),
    "low_scores": (
        "Attention whose scores are all very low: a padded tail outweighs the real keys."
    ),
    "many_steps": (
        "Many steps in a row: each small update is rounded away, so a weight or a moment stalls."
    ),
    "masked_blocks": (
        "Whole blocks of a row at -inf, as with padding: a running maximum gives inf - inf."
    ),
    "mixed_dtypes": (
        "Float32 parameters, or an operand of another dtype: converted wrongly, or not at all."
    ),
    "odd_ratios": (
        "Resampling at many ratios: a gradient goes to a neighbour of the element that was read."
    ),
    "odd_sizes": "Odd sizes: the tail of a tile or of a vectorised loop is dropped or overrun.",
    "options": (
        "Each option of an op: it is ignored, or it selects a kernel with a fault of its own."
    ),
    "ordinary": "The op's own samples: a fault here shows in everyday use.",
    "out_of_range": (
        "A count or a scale that the dtype cannot hold, where the result fits: it is cast too "
        "early."
    ),
    "plain_rows": (
        "Rows of zeros, constant rows and many ties: a scale of 0 divides, or a tie is counted "
        "twice."
    ),
    "positions": "Positions above 256: an index, coordinate or count is kept in the narrow dtype.",
    "repeated_calls": (
        "Two forwards before a backward, or two backwards: what the first call saved is "
        "overwritten."
    ),
    "same_sign": "Same-sign values: nothing cancels, so a narrow accumulator stalls.",
    "shapes": (
        "All sizes and layouts drawn together: an axis of 0 or 1, a fast path, or two large axes."
    ),
    "shared_upstream": (
        "An upstream gradient that another branch reads too, as in x + f(x): backward overwrites "
        "it."
    ),
    "small_scale": (
        "Small values and gradients: an epsilon is wrong, 1 + x loses x, or a step underflows."
    ),
    "special_values": (
        "Subnormals, signed zeros, infinities and signed NaN: flushed, dropped or turned into a "
        "number."
    ),
    "two_lengths": (
        "A long axis that becomes another long one: a position times a length wraps in 32 bits."
    ),
    "unwritten": "New tensors start as NaN: an element that the kernel never writes shows.",
    "workloads": (
        "The calls of real training steps, at their own shapes and strides: a model's own kernels."
    ),
}
