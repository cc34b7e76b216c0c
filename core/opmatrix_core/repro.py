"""A script that shows a fault, for a bug report or for `git bisect run`.

A result may come from an imported file, so its text is written only as comments and literals.
"""

import math
import re
import textwrap

from opmatrix_core.cells import Cell
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.nouns import Direction, Dtype, Evidence, Target
from opmatrix_core.outcomes import HUNG, Outcome, Witness
from opmatrix_core.policy import DEFAULT
from opmatrix_core.program_text import IN_FLOAT64, ON_DEVICE, definitions, literal
from opmatrix_core.programs import Program

RIGHT, WRONG, CANNOT_TELL = 0, 1, 125  # exit codes, as `git bisect run` reads them
LAST_LINES = {RIGHT: "right", WRONG: "WRONG", CANNOT_TELL: "cannot tell"}
CANNOT_RUN = "Cannot check: "
ANOTHER_MACHINE = "This machine differs from the one that found the fault"

_SETTINGS = {
    "deterministic": "torch.use_deterministic_algorithms(True, warn_only=True)",
    "no_grad": "torch.set_grad_enabled(False)",
}
# A library's setting with a value that is no path, and is not given only by its digest.
_VARIABLE = re.compile(
    r"((?:TORCH|PYTORCH|NVIDIA|CUBLAS|DISABLE_ADDMM|ONEDNN|DNNL|MKL|OPENBLAS|TRITON|JAX|CUPY)\w*)"
    r"=(?![0-9a-f]{12}$)([\w:,.-]+)"
)
_OTHER_ERRORS = ("AssertionError", "IndexError", "KeyError", "TypeError", "ValueError")
_TRIES = 100  # of a kernel whose threads may race
_RACES = 10_000  # of one that was seen to vary, whose worst result may be rare
_TRYING = 30  # seconds, after which no further try begins
_REPLAYS = 20  # tries, where each is judged afresh
_SECONDS = 600  # after which a case is given up
# In a new process, a kernel that reads outside its tensors finds zeros or no memory at all. These
# sizes fill one segment of each pool of torch's allocator, and the first part of each stays taken.
# Bytes of 123 are large and finite in every float format.
_LEFTOVERS = [
    "# Leave other data around the tensors, as a long run does.",
    "old = [torch.full([n << 20], 123, dtype=torch.uint8, device=device) for n in (1, 1, 2, 18)]",
    "del old[1::2]",
]
_PROCESSOR = re.compile(r"(.*) (AVX512|AVX2|NO AVX|DEFAULT|SVE\d*|VSX|Z VECTOR)")
# Libraries pick CPU kernels by instruction set, and can be held to a narrower one than they find.
_PLAIN = {"ATEN_CPU_CAPABILITY": "default"}
_NARROWED = {
    "AVX2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"},
    "NO AVX": _PLAIN,
    "DEFAULT": _PLAIN,
}


def of(cell: Cell, outcome: Outcome) -> str:
    """The script for one of the cell's families. It needs only torch if that has a `program`."""
    if cell.target.evidence is not Evidence.RAN:
        raise OpmatrixError(
            f"This result of {cell.op} has no script, because its evidence is"
            f' "{cell.target.evidence}". Get one that ran natively, with `opmatrix run`.'
        )
    if not (outcome.refused or DEFAULT.is_fault(outcome)):
        raise OpmatrixError(
            f"{cell.op} passes on {outcome.family} inputs under the default policy, so there is"
            " no fault for a script to show."
        )
    if not (found := program(outcome)):
        return _replaying(cell, outcome)
    if _is_stop(outcome):
        return _stopping(cell, outcome, found)
    about = cell.op, cell.dtype, cell.direction, cell.target
    return script(*about, outcome.witness, outcome.repeatable is not False)


def program(outcome: Outcome) -> Program | None:
    """The outcome's fault as calls of plain torch, where it could be written so."""
    if _is_stop(outcome):
        return outcome.stopped_program
    return outcome.witness.program if outcome.witness else None


def allowed_error(explained: float, strict: bool) -> float:
    """At a witness's element. A correctly rounded value is within `explained`."""
    return explained * (1 if strict else DEFAULT.margin)


def _is_stop(outcome: Outcome) -> bool:
    """A crash, or else a refusal with no wrong value beside it."""
    return bool(outcome.crashed) or not DEFAULT.fails(outcome)


def script(
    op: str,
    dtype: Dtype,
    direction: Direction,
    target: Target,
    witness: Witness | None,
    repeatable: bool = True,
) -> str:
    """Returns the script for a wrong value."""
    if not (witness and (program := witness.program)):
        raise OpmatrixError(f"This result of {op} has no standalone script.")
    found = (
        f"Found by opmatrix on {witness.case.family} inputs: {witness.tensor} has"
        f" {witness.got:.6g} where float64 gives {witness.expected:.6g}."
    )
    allowed = allowed_error(witness.explained, witness.strict)
    attempt = [
        f"got = {ON_DEVICE}[where].item()",
        "same = str(float(got)) == str(float(expected))  # NaN and the sign of zero count too",
        "right = same or 0 < abs(got - expected) <= allowed",
    ]
    if _may_race(program.device, program.threads, repeatable):
        tries = _TRIES if repeatable else _RACES
        attempt = [
            f"end = time.monotonic() + {_TRYING}",
            f"for _ in range({tries}):  # the result may differ from run to run",
            *_indented([*attempt, "if not right or time.monotonic() > end:", "    break"]),
        ]
    body = [
        *_prepared(program, target, *(_LEFTOVERS if program.device == "cuda" else [])),
        f"where = {tuple(witness.index)}",
        *_expected(program, witness.expected, allowed, target.card),
        f"allowed = {literal(allowed)}  # what honest rounding explains",
        *attempt,
        'print(f"got {got}, expected {expected}, allowed error {allowed:.3g}")',
        f"status.value = {RIGHT} if right else {WRONG}",
    ]
    return _whole([f"{op}, {dtype} {direction}, on {target}.", found], target, body)


def _may_race(device: str, threads: int, repeatable: bool | None) -> bool:
    """A kernel with several threads can seem steady in one run and vary in the next."""
    return device == "cuda" or threads > 1 or repeatable is False


def _expected(program: Program, recorded: float, allowed: float, card: str) -> list[str]:
    by_card = any(x.draw and x.draw.on_card for x in (*program.inputs, *program.upstream))
    if not program.float64:
        same = _unless(f"here == {card!r}", "another card draws other inputs") if by_card else []
        return [*same, f"expected = {literal(recorded)}  # by the op's definition, in float64"]
    lines = [f"expected = {IN_FLOAT64}[where].item()"]
    if math.isfinite(slack := allowed + abs(recorded) / 100) and not by_card:
        kept = f"abs(expected - {recorded!r}) <= {slack:.3g}"
        lines += _unless(kept, "float64 gives another value in this build")
    return lines


def _stopping(cell: Cell, outcome: Outcome, program: Program) -> str:
    """Returns the script for a crash or a refusal."""
    wait = ["torch.cuda.synchronize()"] if program.device == "cuda" else []
    if outcome.crashed:
        lines = [f"status.value = {WRONG}  # it stays so if the process dies or hangs"]
        if seconds := _waited(outcome):
            lines.append(f"signal.alarm({seconds})  # a call that takes this long counts as hung")
        fault = [f"{line}  # raises again if the card has faulted" for line in wait]
        caught, handler = "Exception", [*fault, f"status.value = {CANNOT_TELL}"]
    else:
        # Releases differ in which kind of RuntimeError they raise for a missing kernel.
        kind = outcome.refusal.partition(":")[0]
        caught = kind if kind in _OTHER_ERRORS else "RuntimeError"
        lines, handler = [], [f"status.value = {WRONG}"]
    body = [
        *_prepared(program, cell.target),
        *lines,
        "try:",
        *_indented([ON_DEVICE, *wait]),
        f"except {caught}:",
        *_indented([*handler, "raise"]),
        f"status.value = {RIGHT}",
    ]
    return _whole(_heading(cell, outcome), cell.target, body, _waited(outcome))


def _replaying(cell: Cell, outcome: Outcome) -> str:
    """Returns a script that calls opmatrix, for another library, a suite or huge inputs."""
    witness = outcome.witness
    # A bias shows only over many cases.
    alone = witness and (outcome.mismatched or outcome.excess > DEFAULT.margin)
    case = outcome.stopped if _is_stop(outcome) else witness.case if witness and alone else None
    kind = "crashed" if outcome.crashed else "refused" if _is_stop(outcome) else "wrong"
    stated = re.match(r"(\d{1,4}) threads", cell.target.settings)
    threads = int(stated[1]) if stated else 1
    may_race = _may_race(cell.target.device, threads, outcome.repeatable)
    arguments = {
        "kind": kind,
        "backend": cell.target.backend,
        "op": cell.op,
        "dtype": cell.dtype,
        "direction": cell.direction,
        "family": outcome.family,
        "case": case and case.model_dump_json(),
        "depth": cell.provenance.depth,
        "seed": cell.provenance.seed,
        "hung_after": _waited(outcome),
        "tries": _REPLAYS if kind == "wrong" and case and may_race else 1,
    }
    lines = _machine(cell.target, cell.target.device)
    if cell.target.device == "cpu":
        lines.append(f"torch.set_num_threads({threads})")
    body = [
        *lines,
        "from opmatrix.replaying import replay",
        "",
        "replay(",
        *_indented(["status,", "device,", *(f"{k}={v!r}," for k, v in arguments.items())]),
        ")",
    ]
    heading = [*_heading(cell, outcome), "Plain torch cannot show it, so this needs opmatrix."]
    return _whole(heading, cell.target, body, _waited(outcome))


def _heading(cell: Cell, outcome: Outcome) -> list[str]:
    symptom = outcome.crash or (outcome.refusal if _is_stop(outcome) else outcome.mismatch)
    if not symptom and (witness := outcome.witness):
        symptom = f"{witness.tensor} has {witness.got:.6g} for {witness.expected:.6g}"
    return [
        f"{cell.op}, {cell.dtype} {cell.direction}, on {cell.target}.",
        f"Found by opmatrix on {outcome.family} inputs: {symptom}",
    ]


def _waited(outcome: Outcome) -> int:
    """Returns the seconds after which the worker called the case hung, or 0 if it did not."""
    waited = re.search(rf"{HUNG} in (\d{{1,6}})", outcome.crash)
    return int(waited[1]) if waited else 0


def _whole(heading: list[str], target: Target, body: list[str], waited: int = 0) -> str:
    """`body` sets `status.value`. Whatever else happens to it, the script cannot tell."""
    codes = (
        "It exits with 1 while the fault is there, 0 once it is gone, and 125 if it cannot tell."
    )
    lines = [line for text in (*heading, codes) for line in _comment(text)]
    used = ("base64", "multiprocessing", "os", "signal", "sys", "time", "zlib")
    main = [
        f"status = multiprocessing.RawValue('i', {CANNOT_TELL})",
        "child = multiprocessing.Process(target=check, args=[status])  # it may crash",
        "child.start()",
        f"child.join({waited + _SECONDS})",
        "child.kill()",
        f"print({LAST_LINES}[status.value])",
        "sys.exit(status.value)",
    ]
    code = [
        *_environment(target),
        *("", "", "def check(status):", *_indented(body)),
        *("", "", 'if __name__ == "__main__":', *_indented(main)),
    ]
    lines += [f"import {name}" for name in used if re.search(rf"\b{name}\.", "\n".join(code))]
    return "\n".join([*lines, *code]) + "\n"


def _environment(target: Target) -> list[str]:
    processor = _PROCESSOR.fullmatch(target.card) if target.arch == "cpu" else None
    settings = _NARROWED.get(processor[2], {}) if processor else {}
    given = map(_VARIABLE.fullmatch, target.settings.split(", "))
    settings = settings | {found[1]: found[2] for found in given if found}
    lines = [f"os.environ.setdefault({name!r}, {value!r})" for name, value in settings.items()]
    return ["", "# Use the kernels that the fault was found in.", *lines] if lines else []


def _machine(target: Target, device: str) -> list[str]:
    """Lines that import torch, and say if this is not the machine that found the fault."""
    lines = [
        "import torch",
        "",
        'print("torch", torch.__version__, file=sys.stderr)',
        f"device = {device!r}",
    ]
    if device == "cuda":
        needs = f"the fault was found on {target.card or 'a GPU'}, and this torch sees no GPU"
        lines += [
            *_unless("torch.cuda.is_available()", needs),
            "torch.ones(1, device=device).item()  # raises if this build cannot use the card",
            "here = torch.cuda.get_device_name()",
        ]
        differs = f"here != {target.card!r}"
    elif processor := _PROCESSOR.fullmatch(target.card):
        lines.append("here = torch.backends.cpu.get_cpu_capability()")
        differs = f"here != {processor[2]!r}"
        if " " in processor[1]:  # a model's name, and not just an architecture's
            lines.append("cpu = open('/proc/cpuinfo').read() if sys.platform == 'linux' else ''")
            differs += f" or {processor[1]!r} not in cpu"
    else:
        return lines
    note = [
        f"print({f'{ANOTHER_MACHINE} ({target.card}).'!r})",
        'print(f"Its kernels for {here} may be other ones, and right.", flush=True)',
    ]
    return [*lines, f"if {differs}:", *_indented(note)]


def _prepared(program: Program, target: Target, *before_inputs: str) -> list[str]:
    lines = _machine(target, program.device)
    if program.device == "cpu":
        lines.append(f"torch.set_num_threads({program.threads})")
    if program.tf32 is not None:
        flags = "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32"
        lines.append(f"{flags} = {program.tf32}")
    if program.setting:
        lines.append(_SETTINGS[program.setting])
    return [*lines, *before_inputs, "", *definitions(program), ""]


def _unless(condition: str, reason: str) -> list[str]:
    """Returns lines that end the check with a reason, where a condition does not hold."""
    return [f"if not {condition}:", f"    sys.exit({f'{CANNOT_RUN}{reason}.'!r})"]


def _indented(lines: list[str]) -> list[str]:
    return textwrap.indent("\n".join(lines), "    ").split("\n")


def _comment(text: str) -> list[str]:
    printable = "".join(c if c.isprintable() else " " for c in text)
    # Python reads "coding:" in a first comment as the file's encoding.
    return [f"# {line}" for line in textwrap.wrap(re.sub(r"coding[:=]", "coding ", printable), 96)]
