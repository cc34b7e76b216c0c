"""NVIDIA's cards, and the arch of each. Numbers and probed names work beyond this table."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache

from opmatrix_core.nouns import Evidence, Target

# By compute capability, with the best known first.
CARDS = {
    35: "K40, K20",
    37: "K80",
    50: "M10",
    52: "M60, M40, GTX 980, GTX 970",
    53: "Jetson Nano, TX1",
    60: "P100, GP100",
    61: "P40, P4, GTX 1080, GTX 1070, GTX 1060, Titan Xp",
    62: "TX2",
    70: "V100, V100S, Titan V, GV100",
    72: "Xavier",
    75: "T4, RTX 2080, RTX 2070, RTX 2060, T4G, Titan RTX, GTX 1660, GTX 1650, RTX 8000, T1000",
    80: "A100, A30, A800, A100X",
    86: "A10, A40, RTX 3090, A10G, RTX A6000, RTX A5000, RTX A4500, RTX A4000, A16, A2",
    87: "Orin",
    88: "",
    89: "L4, L40S, RTX 4090, L40, RTX 6000 Ada, RTX 5000 Ada, RTX 4000 Ada, L20, L2",
    90: "H100, H200, GH200, H800, H20",
    100: "B200, GB200, B100",
    101: "",
    103: "B300, GB300",
    107: "",
    110: "Thor, T5000",
    120: "RTX 5090, RTX PRO 6000, RTX 5080",
    121: "DGX Spark, GB10",
}
ARCHS = ("cpu", *(f"sm_{sm}" for sm in CARDS))

# Whole series. They are tried in this order and before the table: an "RTX A6000 Ada" is an Ada.
_SERIES = {
    r"(rtx ?)?a?\d{3,4}( sff)? ?ada|ada|lovelace": 89,
    r"rtx ?pro ?\d{3,4}d?": 120,
    r"quadro rtx ?\d000|(rtx ?)?20[678]0|(gtx ?)?16[356]0|turing": 75,
    r"(rtx ?)?(a\d[05]00|30[5-9]0)": 86,
    r"(rtx ?)?40[5-9]0d?": 89,
    r"(rtx ?)?50[5-9]0d?": 120,
    r"(gtx ?)?10[35678]0|quadro p\d{3,4}": 61,
    r"hopper": 90,
    r"volta": 70,
}
_SUFFIX = r"(?:ti|super|nvl|sxm\d?|pcie)?"
_NUMBER = re.compile(r"(?:sm|compute|cc)?[ _-]?(\d{1,2})[._]?(\d)[af]?")
_SM = re.compile(r"\bsm ?(\d{2,3})[af]?\b")


def archs(text: str, known: Collection[str] = (), probed: Iterable[Target] = ()) -> list[str]:
    """Every arch that `text` names. `known` adds archs to the table, and `probed` cards."""
    name = text.strip().lower()
    if number := _NUMBER.fullmatch(name):
        name = f"sm_{number[1]}{number[2]}"
    if _exists(name, known):
        return [name]
    words = _words(name)
    found = [f"sm_{sm}" for sm in _SM.findall(words) if _exists(f"sm_{sm}", known)]
    found += ["cpu"] * ("cpu" in words.split())
    found += [arch for arch, _ in _mentions(words)]
    return list(dict.fromkeys(found or _among(words, probed)))


def names(arch: str) -> list[str]:
    """Returns the arch's cards as people write them, with the best known first."""
    listed = {f"sm_{sm}": cards for sm, cards in CARDS.items()}.get(arch)
    return listed.split(", ") if listed else []


def short_name(card: str) -> str:
    """ "H100" from "NVIDIA H100 80GB HBM3". Empty for a card that is not known."""
    for arch, words in _mentions(_words(card)):
        listed = (name for name in names(arch) if re.fullmatch(_pattern(name) + _SUFFIX, words))
        return next(listed, words.upper().replace("ADA", "Ada"))
    return ""


def _exists(arch: str, known: Collection[str]) -> bool:
    """Any number from 100 up may be a card that is newer than this release."""
    return arch in ARCHS or arch in known or bool(re.fullmatch(r"sm_1\d\d", arch))


def _mentions(words: str) -> Iterator[tuple[str, str]]:
    """Each card's arch and the words that name it, from left to right."""
    pattern, sms = _table()
    for match in pattern.finditer(words):
        yield f"sm_{sms[int(str(match.lastgroup)[1:])]}", match[0]


def _among(words: str, probed: Iterable[Target]) -> list[str]:
    """Returns the archs of the probed cards that the words name, by model or by whole name."""
    named = any(map(str.isdigit, words))
    return sorted(
        target.arch
        for target in probed
        if target.evidence is Evidence.RAN and target.arch != "cpu" and words
        if words == (card := _words(target.card)) or (named and f" {words} " in f" {card} ")
    )


@cache
def _table() -> tuple[re.Pattern[str], list[int]]:
    rows = _SERIES | {_pattern(name): sm for sm in CARDS for name in names(f"sm_{sm}")}
    choices = "|".join(f"(?P<n{number}>{row})" for number, row in enumerate(rows))
    return re.compile(rf"\b(?:{choices}){_SUFFIX}\b"), list(rows.values())


def _pattern(name: str) -> str:
    return name.lower().replace(" ", " ?")


def _words(text: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", text.lower()))
