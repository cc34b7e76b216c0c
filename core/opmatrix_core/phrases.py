"""Counts and lists, as they read in a sentence."""

from collections.abc import Sequence


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 case" or "1,200 cases"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_few(names: Sequence[str], shown: int) -> str:
    """Such as "add, mul and 3 more"."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
