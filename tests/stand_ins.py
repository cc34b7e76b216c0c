"""Stand-ins for builds of torch, which start at once and have just what one small script needs."""

import sys
import zipfile

from opmatrix_core.outcomes import Case, Witness
from opmatrix_core.programs import Program, Step
from tests.made_up import CPU, bad, cell, good

_TORCH = """
import os, signal, types
__version__ = {version!r}
backends = types.SimpleNamespace(cpu=types.SimpleNamespace(get_cpu_capability=lambda: "AVX2"))
cuda = types.SimpleNamespace(is_available=lambda: False)
calls = 0

def set_num_threads(count):
    pass

class Tensor(float):
    __getitem__ = lambda self, index: self
    item = lambda self: float(self)

def ones():
    global calls
    calls += 1
    return Tensor({value})

def missing():
    raise NotImplementedError("no kernel for this dtype")

{at_import}
"""
_CRASH = "os.kill(os.getpid(), signal.SIGSEGV)"
KINDS = {
    "right": ("1", ""),
    "wrong": ("2", ""),
    "nan": ("'nan'", ""),
    "racy": ("2 if calls == 7 else 1", ""),
    "seldom": ("2 if calls == 3000 else 1", ""),
    "slow": ("1 if calls < 100 else missing()", "import time; time.monotonic = lambda: calls"),
    "refuses": ("missing()", ""),
    "older": ("1", "del ones"),
    "crashes": (_CRASH, ""),
    "unbuilt": ("1", "raise ImportError('libtorch_cpu.so: no such file')"),
    "crashes at import": ("1", _CRASH),
}
PROGRAM = Program(
    device="cpu",
    inputs=[],
    steps=[Step(function="torch.ones", args=[], kwargs={}, results=1)],
    outputs=[0],
    float64=False,
)


def source(kind, version="2.13.0"):
    value, at_import = KINDS[kind]
    return _TORCH.format(version=version, value=value, at_import=at_import)


def interpreter(folder, kind, version="2.13.0"):
    """A Python that sees no package but that torch."""
    folder.mkdir(parents=True)
    (folder / "torch.py").write_text(source(kind, version))
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{sys.executable}" -S -B "$@"\n')
    python.chmod(0o755)
    return python


def wheel(folder, kind, version):
    info = f"torch-{version}.dist-info"
    with zipfile.ZipFile(folder / f"torch-{version}-py3-none-any.whl", "w") as file:
        file.writestr("torch.py", source(kind, version))
        file.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        )
        file.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        file.writestr(f"{info}/RECORD", "")


def wrong_value(program=PROGRAM, **fields):
    """An outcome that the `wrong` build gives."""
    witness = Witness(
        case=Case(family="long", variant="0"),
        inputs="bf16[4]",
        tensor="output 0",
        index=[0],
        got=2,
        expected=1,
        explained=0.01,
        operator="ones",
        program=program,
    )
    return bad("long", witness=witness, **fields)


def faulty(outcome=None, target=CPU, **more):
    return cell(good(), outcome or wrong_value(), target=target, **more)
