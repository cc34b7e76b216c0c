"""Reading PTX: does a kernel use a format's own instructions, or emulate them?"""

import re
from collections.abc import Iterable

from opmatrix_core.formats import Format
from opmatrix_core.phrases import first_few

WIDE = {"f32", "f64"}
# These carry a type, but compute nothing.
MOVES = {"ld", "st", "mov", "selp", "shfl"}
INTEGER = "Emulated with integer instructions: no floating-point one."

ENTRY = re.compile(r"^(?:\.\w+ )*\.(?:entry|func) +(?:\(.*?\) *)?([\w$]+)", re.MULTILINE)
# Inline assembly puts several instructions on a line, and some behind a predicate.
OPCODE = re.compile(r"(?:^|[;{])\s*(?:@!?%?\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)", re.MULTILINE)


def opcodes(ptx: str) -> dict[str, tuple[str, ...]]:
    """The kinds of instruction in each function, such as "fma.rn.bf16"."""
    _, *parts = ENTRY.split(re.sub(r"//.*", "", ptx))
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))
    return {name: tuple(sorted(set(OPCODE.findall(body)))) for name, body in bodies.items()}


def route(opcodes: Iterable[str], format: Format) -> str:
    """How a kernel gets its result, in a sentence that starts with "Native" or "Emulated"."""
    dtype = format.name
    own = dtype.rpartition("_")[2].replace("fp", "f")  # as in "f16" and "e4m3"
    work = {code: set(code.split(".")) for code in opcodes if code.split(".")[0] not in MOVES}
    tensor_core = [code for code, parts in work.items() if "mma" in parts]
    narrow = [code for code, parts in work.items() if parts & {own, f"{own}x2"}]
    wide = [code for code, parts in work.items() if parts & WIDE and code not in narrow]
    # Codes have no arithmetic, so any instruction for them is the conversion itself.
    if native := tensor_core or (narrow if format.quantised else []):
        return f"Native: {first_few(native, 3)}."
    loop = " in a compare-and-swap loop" if any("cas" in parts for parts in work.values()) else ""
    if wide:
        rest = (
            f"{dtype} instructions: {first_few(narrow, 3)}" if narrow else f"no {dtype} instruction"
        )
        return f"Emulated through float{loop}: {first_few(wide, 3)}; {rest}."
    if narrow:
        return f"{'Emulated' if loop else 'Native'}{loop}: {first_few(narrow, 3)}."
    return INTEGER
