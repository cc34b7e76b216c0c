"""Which of PyTorch's tests our runs can speak for.

Most of its tests check what we never look at (`out=`, JIT, meta tensors, other dtypes), so a right
value says nothing of their skips. Only a test whose comparison the worker made can be stale.
"""

from fnmatch import fnmatchcase

from opmatrix_core.formats import DTYPES, FORMATS, STORED, Dtype
from opmatrix_core.outcomes import Claim, Outcome, Skip

# The name that a user's own table gives its skips and tolerances: they are about the op's values.
OWN_TEST = "your test"

# What `torch.testing` allows with no override.
DEFAULT_ATOL = 1e-5
_RTOL = {"bfloat16": 1.6e-2, "float16": 1e-3, "float32": 1.3e-6}  # it holds fp8 to the bit
DEFAULT_RTOL = {name: _RTOL.get(FORMATS[name].torch, 0) for name in DTYPES}
# One ULP is at most this share of a normal value.
EPSILON = {name: 2 * STORED[FORMATS[name].torch].unit for name in DTYPES}


# Tests that compare the eager op's values with a reference, and so see the error that we measure.
_COMPARING = (
    OWN_TEST,
    "[*].[*]",
    "TestUnaryUfuncs.[*]",
    "TestBinaryUfuncs*.[*]",
    "*.test_reference_numerics*",
    "*.test_reference_masked",
    "TestReductions.test_ref_small_input",
    "TestReductions.test_ref_duplicate_values",
)

# These fail when the dtype table is wrong, so to skip one hides a wrong claim.
_GUARDING = ("TestCommon.test_dtypes", "TestCommon.*", "*.test_dtypes", "*.*")


def is_stale(skip: Skip) -> bool | None:
    """Whether a valid op's skip is needless. None if the test checks more than we do."""
    return True if skip.test == OWN_TEST else skip.passes


def compares_values(test: str) -> bool:
    return any(fnmatchcase(test, pattern) for pattern in _COMPARING)


def guards_claims(test: str) -> bool:
    return test in _GUARDING


def for_another_device(claim: Claim) -> bool:
    """An entry under `onlyCUDA` or `onlyCPU` has dtypes for the other device that mean nothing."""
    return any(s.test == "*.*" and s.reason.startswith("Only runs on") for s in claim.skips)


def within_defaults(outcome: Outcome, dtype: Dtype) -> bool:
    """Whether the worst error would pass with no override."""
    return outcome.abs_error <= DEFAULT_ATOL or outcome.ulp * EPSILON[dtype] <= DEFAULT_RTOL[dtype]
