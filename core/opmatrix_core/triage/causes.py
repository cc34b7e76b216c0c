"""Which failures share a cause, and which messages are about the machine and not the code."""

import re
from functools import lru_cache

# Each is printed by the tool at fault. Running out of GPU memory, an illegal access, a timeout
# and a crashed test process are absent on purpose: the code under test causes those too.
_INFRASTRUCTURE = {
    "A git clone or fetch failed": (
        r"fatal: (unable to access|could not read from remote|clone of .{1,300} failed|early EOF"
        r"|the remote end hung up)|error: RPC failed|Failed to clone '"
        r"|Command '.{0,40}\bgit\W{1,4}(clone|fetch|submodule)\b.{0,400} non-zero exit"
        r"|\bgit clone\b.{0,200}\bfailed"
    ),
    "A disk is full": r"No space left on device|Disk quota exceeded|\bENOSPC\b",
    "The network failed": (
        r"Temporary failure in name resolution|Could not resolve host|Network is unreachable"
    ),
    "The driver or the card failed": (
        r"uncorrectable (ECC|NVLink) error|fallen off the bus|Driver/library version mismatch"
        r"|CUDA driver version is insufficient|CUDA driver initialization failed"
        r"|no CUDA-capable device is detected|Found no NVIDIA driver|Failed to initialize NVML"
        r"|couldn't communicate with the NVIDIA driver|devices? (is/are|are|is) busy or unavailable"
    ),
    "A CI runner was lost": (
        r"runner.{0,100} lost communication with the server|runner has received a shutdown signal"
    ),
}
_INFRASTRUCTURE_PATTERNS = {
    reason: re.compile(pattern, re.IGNORECASE) for reason, pattern in _INFRASTRUCTURE.items()
}
_ASSERTION = re.compile(
    r"assert|^expected|^Value of:|ComparisonFailure|^Failed: DID NOT RAISE", re.IGNORECASE
)

# Unrelated bugs print these same words, so they say nothing of the cause.
_GENERIC = re.compile(
    r"^$|^[\w.]+:?$|^(AssertionError: )?assert\b| [!=]= |^Value of:|^The difference between"
    r"|\bnot (close|equal|true|false|none|found in|less than|greater than)\b|\bunexpectedly\b"
    r"|\bexpected:|Expected equality|\bexpect\(|DID NOT RAISE|not raised|XPASS|^KeyError: \d+$"
    r"|exit(ed)? (with|code|status)|crashed while running|\bSIG[A-Z]{3,4}\b|segmentation fault"
    r"|illegal memory access|device-side assert|timed? ?out|^(test )?fail(ed|ure)$"
    r"|misaligned address|illegal instruction|launch failure|Caused by sample input",
    re.IGNORECASE,
)
_PHASE = re.compile(r'failed on (?:setup|teardown) with "(.*?)"?', re.DOTALL)
_LOCATION = re.compile(r"(\S+:\d+|unknown file)\n")  # gtest's first line
# PyTorch raises an error again as a plain `Exception` when it can name the sample, so the class
# is left out wherever the words can stand without it.
_CLASS = re.compile(r"^[\w.]*(Error|Exception): (?=\S+ \S+ \S)")
_VARYING = re.compile(
    r"0x[0-9a-f]+|\b[0-9a-f]{12,}\b|/tmp/\S+|\b(torch\.|c10::)?(b?float(16|32|64)?|half|double)\b"
    r"|(?<![a-z\d])\d+(\.\d+)?(e[-+]?\d+)?",
    re.IGNORECASE,
)


def headline(message: str) -> str:
    """The line that names the error."""
    text = message.strip()
    if phase := _PHASE.fullmatch(text):
        text = phase[1]
    if location := _LOCATION.match(text):
        text = text[location.end() :]
    return text.partition("\n")[0].strip()


@lru_cache(maxsize=4096)
def infrastructure(message: str) -> str:
    """What went wrong with the machine, or nothing.

    An assertion that quotes such a message is a test of error handling, and does not count.
    """
    if _ASSERTION.search(headline(message)[:60]):
        return ""
    return next((why for why, rule in _INFRASTRUCTURE_PATTERNS.items() if rule.search(message)), "")


def signature(message: str, owner: str) -> str:
    """Failures with one cause share this key. `owner` is the op, or else the test function."""
    if reason := infrastructure(message):
        return reason
    shape, generic = _shape(headline(message))
    return f"{owner}\n{shape}" if generic else shape


def title(message: str, owner: str) -> str:
    """What a group of such failures is called."""
    line = headline(message)
    return f"{owner}: {line}" if owner and _shape(line)[1] and not infrastructure(message) else line


@lru_cache(maxsize=4096)
def _shape(line: str) -> tuple[str, bool]:
    """The line without what varies from run to run, and whether any bug might print it."""
    return _VARYING.sub("#", _CLASS.sub("", line)), bool(_GENERIC.search(line))
