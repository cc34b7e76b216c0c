"""From names as people type them to the one name that is stored."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from opmatrix_core import cards, formats
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.formats import DTYPES, Dtype
from opmatrix_core.nouns import Target
from opmatrix_core.opinfo_names import ALIASES
from opmatrix_core.phrases import first_few
from opmatrix_core.policy import POLICIES, Policy

DEFAULT_BACKEND = "torch"
BACKENDS = (DEFAULT_BACKEND, "compile", "cupy", "jax", "cuda")

ARCHS = cards.ARCHS

_BACKENDS = {"pytorch": "torch", "eager": "torch", "torch.compile": "compile"}

_FUNCTIONAL = "nn.functional."
_ATEN = re.compile(r"(?:(?:torch\.)?ops\.)?aten(?:::|\.)([^.]*)(?:\.\w+)?")
_NAMESPACED = re.compile(r"^(linalg|special|fft)_")


def dtype(text: str) -> Dtype:
    name = formats.squeezed(text)
    spelt = {key: x for x in DTYPES for key, row in formats.SPELLINGS.items() if row.name == x}
    if name in spelt:
        return spelt[name]
    # "fp8" and "float8" start the names of two.
    close = [key for key in spelt if len(name) > 2 and key.startswith(name)] or _close(name, spelt)
    meant = [] if name in formats.SPELLINGS else sorted({str(spelt[key]) for key in close})
    raise _unknown("dtype", text, meant, f"Choose from {', '.join(DTYPES)}.")


def arch(text: str, known: Collection[str] = (), probed: Iterable[Target] = ()) -> str:
    """`known` and `probed` add the archs and the cards that workers have found."""
    found = cards.archs(text, known, probed)
    if len(found) > 1:
        raise OpmatrixError(f'"{text}" names several archs: {", ".join(found)}. Give one.')
    if found:
        return found[0]
    choices = [name for arch in ARCHS for name in (arch, *cards.names(arch))]
    hint = "Give one such as sm_90, 9.0, H100 or cpu. A card's own is in `opmatrix probe`."
    raise _unknown("arch", text, _close(text.strip().lower(), choices), hint)


def backend(text: str, known: Collection[str] = ()) -> str:
    name = text.strip() if text.strip() in known else text.strip().lower()
    name = _BACKENDS.get(name, name)
    choices = sorted({*BACKENDS, *known})
    if name not in choices:
        raise _unknown("backend", text, _close(name, choices), f"Choose from {', '.join(choices)}.")
    return name


def policy(text: str) -> Policy:
    """A policy's name without its version means the latest."""
    name = text.strip().lower()
    named = [p for p in POLICIES.values() if name in (p.name, p.name.rpartition("-")[0])]
    if not named:
        raise _unknown("policy", text, [], f"Choose from {', '.join(POLICIES)}.")
    return named[-1]


def cuda(text: str) -> str:
    """Also reads the spelling of wheels: cu118 is 11.8."""
    name = text.strip().lower()
    if wheel := re.fullmatch(r"cu(\d\d)(\d)", name):
        return f"{wheel[1]}.{wheel[2]}"
    if plain := re.fullmatch(r"(?:cuda|cu)?[ _-]?(\d{1,2}(?:\.\d+){0,2})(?:\.x)?", name):
        return ".".join(plain[1].split(".")[:2])
    raise OpmatrixError(f'"{text}" is no CUDA version. Give one such as 12 or 12.9.')


def version_matches(wanted: str, version: str) -> bool:
    """Whole parts only: 12 admits 12.1 and 12.10, and 12.1 does not admit 12.10."""
    rest = version.removeprefix(wanted)
    return version.startswith(wanted) and (not rest or not rest[0].isdigit())


def is_glob(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def glob(text: str) -> str:
    return _unprefixed(text.strip())


def matching(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """The names that any of these already spelt names or globs selects."""
    found: set[str] = set()
    for pattern in patterns:
        if pattern in names:
            found.add(pattern)
        elif is_glob(pattern):
            # A pattern has lost its "torch.", which a few names do start with.
            spelt = ((name, (name, name.removeprefix("torch."))) for name in names)
            found.update(name for name, ways in spelt if any(fnmatchcase(x, pattern) for x in ways))
    return sorted(found)


def find_ops(text: str, known: Collection[str]) -> list[str]:
    """The ops that `text` selects, if any: one name, a glob's matches, or an op's variants."""
    text = text.strip().removesuffix("()")
    if text in known:
        return [text]
    if is_glob(text):
        return matching([text, glob(text)], known)
    name = _unprefixed(text)
    bare = name.removeprefix(_FUNCTIONAL)
    others = (f"torch.ops.aten.{bare}", f"torch.{bare}", ALIASES.get(bare.lower(), bare))
    for reading in (name, bare, _FUNCTIONAL + bare, *others):
        if reading in known:
            return [reading]
        lower = reading.lower()
        if same := [op for op in known if op.lower() == lower]:
            return sorted(same)
        if variants := [op for op in known if op.lower().startswith(f"{lower}.")]:
            return sorted(variants)
    return []


def ops(text: str, known: Collection[str]) -> list[str]:
    if found := find_ops(text, known):
        return found
    if is_glob(text):
        raise OpmatrixError(f'No op matches "{text}". Try a wider pattern, such as "*norm*".')
    raise _unknown("op", text, near(text, known), "Ops go by their OpInfo names.")


def near(text: str, known: Collection[str]) -> list[str]:
    """A few ops that are spelt nearly so."""
    return _close(_unprefixed(text), known)


def op(text: str, known: Collection[str]) -> str:
    found = ops(text, known)
    if len(found) > 1:
        raise OpmatrixError(
            f'"{text}" stands for several ops: {first_few(found, 8)}.'
            " Name one, or see them all with `opmatrix matrix --op`."
        )
    return found[0]


def _unprefixed(text: str) -> str:
    if aten := _ATEN.fullmatch(text):
        return _NAMESPACED.sub(r"\1.", aten[1])
    name = text.removeprefix("torch.").removeprefix("Tensor.")
    return re.sub(r"^(F|functional)\.", _FUNCTIONAL, name)


def _close(text: str, choices: Iterable[str]) -> list[str]:
    from difflib import get_close_matches

    def squeezed(name: str) -> str:
        return name.lower().replace(_FUNCTIONAL, "").replace("_", "")

    groups: dict[str, list[str]] = {}
    for choice in sorted(choices):
        for key in {squeezed(choice), *squeezed(choice).split(".")}:
            groups.setdefault(key, []).append(choice)
    wanted = squeezed(text)
    keys = [wanted] if wanted in groups else get_close_matches(wanted, groups, cutoff=0.7)
    return list(dict.fromkeys(choice for key in keys for choice in groups[key]))[:3]


def _unknown(kind: str, text: str, close: list[str], otherwise: str) -> OpmatrixError:
    hint = f"Did you mean {' or '.join(close)}?" if close else otherwise
    return OpmatrixError(f'No {kind} is called "{text}". {hint}')
