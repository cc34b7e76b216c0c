"""One row for each cause, with its class, its evidence and what people have done about it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from typing import Literal

from opmatrix_core.nouns import Model, digest
from opmatrix_core.phrases import counted, first_few
from opmatrix_core.triage.classes import Class, Label, Rate, classify
from opmatrix_core.triage.sightings import Dossier, Fault, Place, Replay, Turn

ActionKind = Literal["link", "unlink", "note", "mute", "unmute"]

SHOWN = 3


class Action(Model):
    """What a person did to a group."""

    group: str
    kind: ActionKind
    text: str = ""  # the issue, the note, or the reason for a mute
    until: date | None = None  # the last day of a mute, in UTC
    author: str = ""
    at: datetime
    once: str = ""  # names the form that it came from, which may arrive twice
    # The group as it stood: each symptom, and the size of each member's error.
    symptoms: frozenset[str] = frozenset()
    errors: dict[str, float] = {}
    sites: dict[str, str] = {}
    flaky: bool = False
    branch: str = ""  # the pull request or branch that alone had it; empty for the main line
    since: datetime | None = None  # as in `Place`
    ended: bool = False  # kept once the runs that ended it are pruned


class Note(Model):
    text: str
    author: str
    at: datetime


class Member(Model):
    place: Place
    kind: Class
    message: str
    rate: Rate | None = None
    repro: str = ""  # the id that `opmatrix repro` takes
    replays: list[Replay] = []


class Group(Model):
    id: str
    kind: Class
    title: str
    detail: str = ""  # one member's traceback
    evidence: list[str]
    members: list[Member]
    issue: str = ""
    notes: list[Note] = []
    muted_until: date | None = None
    replayable: bool = False
    replaying: bool = False
    rerunnable: bool = False

    @property
    def open(self) -> bool:
        return self.kind.open and not self.muted_until

    @property
    def extent(self) -> str:
        """Such as "6 failures on cpu, sm_90"."""
        noun = "result" if self.kind is Class.FIXED else "failure"
        archs = first_few(sorted({member.place.target.arch for member in self.members}), SHOWN)
        return f"{counted(len(self.members), noun)} on {archs}"

    @property
    def examples(self) -> str:
        return first_few(list(dict.fromkeys(one.place.subject for one in self.members)), SHOWN)

    @property
    def symptom(self) -> str:
        """How its most urgent cell fails. For a test, the title has said that."""
        first = self.members[0]
        return first.message if first.place.result and self.kind is not Class.FIXED else ""

    @property
    def gist(self) -> list[str]:
        """As much of the evidence as suits a list of groups."""
        return self.evidence[:SHOWN]


class Triage(Model):
    scope: str
    baseline: str
    checked: int  # the cells and tests that were looked at
    unfinished: int = 0  # tasks that have not run: their job is under way, or was cancelled
    groups: list[Group]

    @property
    def basis(self) -> str:
        return f"Checked {self.checked:,} results of {self.scope} against {self.baseline}."

    @property
    def clear(self) -> bool:
        """Everything has run, and every failure is explained or muted."""
        return bool(self.checked) and not self.unfinished and not any(g.open for g in self.groups)

    @property
    def headline(self) -> str:
        if self.clear:
            return "Nothing needs attention."
        said = []
        if count := sum(group.open for group in self.groups):
            said.append(f"{counted(count, 'cause needs', 'causes need')} attention.")
        if left := self.unfinished:
            said.append(f"{counted(left, 'task has', 'tasks have')} not run.")
        return " ".join(said) or "No results to triage."

    @property
    def tally(self) -> str:
        """Such as "2 new, 1 flaky, 1 muted"."""
        counts = Counter("muted" if group.muted_until else group.kind for group in self.groups)
        return ", ".join(f"{count:,} {kind}" for kind, count in counts.items())


def group_id(dossier: Dossier) -> str:
    if dossier.now.finding.failing or not dossier.baseline:
        return digest(dossier.now.finding.cause)[:8]
    return digest(f"fixed\n{dossier.baseline.finding.cause}")[:8]


def _symptoms(dossier: Dossier) -> frozenset[str]:
    faults = dossier.now.finding.failing
    return frozenset(digest(f"{family}\n{fault.symptom}") for family, fault in faults.items())


def _faults(dossier: Dossier) -> dict[str, Fault]:
    # Named without the versions, so that a driver's upgrade does not end a mute.
    place, finding = dossier.now
    where = f"{place.subject}\n{place.target.arch}\n{place.target.backend}"
    return {digest(f"{where}\n{name}\n{f.symptom}"): f for name, f in finding.failing.items()}


def as_it_stands(action: Action, dossiers: Sequence[Dossier]) -> Action:
    """Tie an action to the failures that the person saw."""
    errors: dict[str, float] = {}
    sites = {}
    for dossier in dossiers:
        for key, fault in _faults(dossier).items():
            errors[key], sites[key] = max(errors.get(key, 0), fault.size), fault.site
    failed = [dossier.baseline for dossier in dossiers if dossier.baseline]
    places = [s.place for s in (*failed, *(d.now for d in dossiers)) if s.finding.failing]
    branch = min((place.branch for place in places), default="")
    seen = {
        "symptoms": frozenset().union(*map(_symptoms, dossiers)),
        "errors": errors,
        "sites": sites,
        "branch": branch,
        "since": max((place.order[0] for place in places if place.branch == branch), default=None),
        "flaky": all(classify(dossier)[0].kind is Class.FLAKY for dossier in dossiers),
    }
    return action.model_copy(update=seen)


def make_groups(dossiers: Iterable[Dossier], actions: Iterable[Action], today: date) -> list[Group]:
    """Returns the groups, with the most urgent first. `actions` must come oldest first."""
    by_cause: dict[str, list[Dossier]] = defaultdict(list)
    for dossier in dossiers:
        if dossier.now.finding.failing or classify(dossier):
            by_cause[group_id(dossier)].append(dossier)
    history: dict[str, list[Action]] = defaultdict(list)
    for action in actions:
        history[action.group].append(action)
    groups = [_group(key, members, history[key], today) for key, members in by_cause.items()]
    harms = {key: max(one.now.finding.harm for one in its) for key, its in by_cause.items()}
    return sorted(
        groups,
        key=lambda g: (bool(g.muted_until), g.kind.rank, -harms[g.id], -len(g.members), g.title),
    )


def in_force(actions: Sequence[Action]) -> list[Action]:
    """Returns the link and the mute of one group, unless they have been undone."""
    both = _standing(actions, "link", "unlink"), _standing(actions, "mute", "unmute")
    return list(filter(None, both))


def has_recovered(action: Action, dossier: Dossier) -> bool:
    """Whether the failure has passed since, on a branch that had it. A flaky one does by nature."""
    now, old = dossier.now, dossier.baseline
    if action.flaky or now.finding.passed_once:
        return False
    turns = list(dossier.turns)
    if old and now.finding.families & old.finding.passing:
        turns.append(Turn(old.place, passed=True))
    failing = {action.branch}
    for place, passed in sorted(turns, key=lambda turn: turn.place.order):
        older = place.branch == action.branch and place.order[0] < (action.since or place.order[0])
        if (
            place.at > action.at
            and not older
            and place.branch in ("", action.branch, now.place.branch)
        ):
            if passed and place.branch in failing:
                return True
            failing |= set() if passed else {place.branch}
    return False


def _standing(actions: Sequence[Action], do: ActionKind, undo: ActionKind) -> Action | None:
    last = next((action for action in reversed(actions) if action.kind in (do, undo)), None)
    return last if last and last.kind == do else None


def _group(key: str, dossiers: list[Dossier], actions: list[Action], today: date) -> Group:
    link = _standing(actions, "link", "unlink")
    labelled = [(dossier, classify(dossier, _issue(link, dossier))) for dossier in dossiers]
    # The most urgent member speaks for the group, so that no other can excuse it.
    labelled.sort(key=lambda pair: _urgency(*pair))
    first, (label, *_) = labelled[0]
    shown = (first.baseline if label.kind is Class.FIXED and first.baseline else first.now).finding
    evidence = _evidence([labels for _, labels in labelled])
    evidence += _partly_replayed(dossiers)
    if link and label.kind not in (Class.KNOWN, Class.FIXED):
        evidence.insert(0, f"The failure has changed since it was linked to {link.text}.")
    mute = _standing(actions, "mute", "unmute")
    until = mute.until if mute and mute.until and mute.until >= today else None
    if mute and until and any(_changed(mute, dossier) for dossier in dossiers):
        evidence.insert(0, f"Its mute until {until} has ended, because the failure changed.")
        until = None
    return Group(
        id=key,
        kind=label.kind,
        title=shown.title,
        detail=shown.detail,
        evidence=evidence,
        members=[_member(dossier, labels) for dossier, labels in labelled],
        issue=link.text if link else "",
        notes=[
            Note(text=action.text, author=action.author, at=action.at)
            for action in actions
            if action.kind in ("note", "mute") and action.text
        ],
        muted_until=until,
        replayable=any(dossier.now.finding.cases for dossier in dossiers),
        rerunnable=any(dossier.now.place.op for dossier in dossiers),
        replaying=any(dossier.replaying for dossier in dossiers),
    )


def _urgency(dossier: Dossier, labels: Sequence[Label]) -> tuple[int, float, str]:
    return labels[0].kind.rank, -dossier.now.finding.harm, dossier.now.place.subject


def _partly_replayed(dossiers: Sequence[Dossier]) -> list[str]:
    replayed = [
        any(replay.family == case.family for replay in dossier.replays)
        for dossier in dossiers
        for case in dossier.now.finding.cases
    ]
    if all(replayed) or not any(replayed):
        return []
    share = f"{sum(replayed):,} of its {len(replayed):,} failing cases"
    return [f"Replays cover only {share}. Replay again for others."]


def _issue(link: Action | None, dossier: Dossier) -> str:
    """A link reaches the same symptom elsewhere, but never a regression that nobody has seen."""
    if not link or link.ended or not _symptoms(dossier) <= link.symptoms:
        return ""
    if _faults(dossier).keys() <= link.errors.keys():
        return "" if _changed(link, dossier) else link.text
    return "" if classify(dossier)[0].kind is Class.NEW else link.text


def _changed(action: Action, dossier: Dossier) -> bool:
    return (
        action.ended
        or has_recovered(action, dossier)
        or any(
            key not in action.errors
            or fault.outgrew(action.errors[key])
            or fault.moved(action.sites.get(key, ""))
            for key, fault in _faults(dossier).items()
        )
    )


def _member(dossier: Dossier, labels: Sequence[Label]) -> Member:
    place, finding = dossier.now
    return Member(
        place=place,
        kind=labels[0].kind,
        message=finding.message,
        rate=next((label.rate for label in labels if label.rate), None),
        repro=finding.repro,
        replays=dossier.replays,
    )


def _evidence(members: Sequence[Sequence[Label]]) -> list[str]:
    counts = Counter(label.evidence for labels in members for label in labels)
    return [
        text if count == len(members) else f"{text} ({count:,} of {len(members):,})"
        for text, count in counts.items()
    ]
