"""Templates, and the few words and signs that only pages use. Every value is escaped."""

import re
import secrets
import shlex
from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from opmatrix_core import allowances, coverage, harm, judges, reasons
from opmatrix_core.answers import arch_title, called, find_out, sources, word
from opmatrix_core.families import DESCRIPTIONS
from opmatrix_core.matrix import NO_GRADIENT
from opmatrix_core.nouns import DEPTHS, DIRECTIONS, DTYPES, Evidence, Target
from opmatrix_core.phrases import counted
from opmatrix_core.policy import DEFAULT, FLOOR, POLICIES
from opmatrix_service.pages.links import is_web_address, url

# So that colour is never the only signal.
SIGNS = {
    "crashed": "✸",
    "wrong": "✕",
    "limited": "▲",
    "unsupported": "⊘",
    "inconclusive": "?",
    "untested": "·",
    "valid": "✓",
    NO_GRADIENT: "\N{EN DASH}",
}
# A second line of defence: were escaping ever missed, no script or outside address would load.
CONTENT_POLICY = "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"


def style(kind: str) -> str:
    """The CSS class of a verdict, a class of failure or a state."""
    return kind.replace(" ", "-")


def described(target: Target) -> list[str]:
    """What follows a target's name. That it ran goes without saying."""
    name = called(target)
    lines = (
        target.arch,
        target.card.removeprefix("NVIDIA "),
        f"CUDA {target.cuda}" if target.cuda else "",
        f"{target.backend} {target.backend_version}".strip(),
        target.settings,
        "" if target.evidence is Evidence.RAN else target.evidence,
    )
    return [line for line in lines if line not in ("", name)]


def strongest_first(targets: dict[str, Target]) -> dict[str, Target]:
    """Native runs would otherwise be lost among scores of compile targets."""
    return dict(sorted(targets.items(), key=lambda pair: list(Evidence).index(pair[1].evidence)))


def _prose(text: object) -> Markup:
    """Messages are written for a terminal too, with commands between backticks."""
    parts = enumerate(re.split(r"`([^`]+)`", str(text)))
    return Markup().join(Markup("<code>{}</code>").format(p) if n % 2 else p for n, p in parts)


def _when(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _span(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _excess(excess: float) -> str:
    return f"≤ {excess:.3g}" if 0 < excess <= FLOOR else f"{excess:.3g}"


def _short_size(size: int) -> str:
    """Formats a power of two briefly."""
    return f"{size:,}" if size < 2**20 else f"{size >> 20:,} Mi"


def _breakable(name: str) -> Markup:
    """A narrow screen may break a name after a dot or an underscore, and not within a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[^._][._])(?=[^._])", name))


_templates = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "when": _when,
    "span": _span,
    "excess": _excess,
    "counted": counted,
    "short_size": _short_size,
    "breakable": _breakable,
    "harm": harm.in_words,
    "kernels": coverage.named,
    "coverage_lines": coverage.in_words,
    "arch_title": arch_title,
    "word": word,
    "style": style,
    "described": described,
    "called": called,
    "prose": _prose,
    "strongest_first": strongest_first,
    "spec": format,
    "quoted": shlex.quote,
}
_templates.tests |= {"web_address": is_web_address, "old_judge": judges.is_old}
_templates.globals |= {
    "url": url,
    "sources": sources,
    "find_out": find_out,
    "nonce": lambda: secrets.token_hex(8),
    "in_place_of": reasons.in_place_of,
    "ALLOWANCES": allowances.REASONS,
    "SIGNS": SIGNS,
    "FAMILIES": DESCRIPTIONS,
    "DTYPES": DTYPES,
    "DEPTHS": DEPTHS,
    "DIRECTIONS": DIRECTIONS,
    "POLICIES": POLICIES,
    "DEFAULT_POLICY": DEFAULT.name,
}


def render(template: str, **context: object) -> str:
    return _templates.get_template(f"{template}.html").render(context)
