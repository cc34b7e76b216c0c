"""The manual's examples run and print what it shows, and its names and links are real."""

import inspect
import re
import shlex

import pytest
import torch

from opmatrix import Client, check, scan
from opmatrix_core.hazards import HAZARDS
from opmatrix_core.nouns import Verdict
from opmatrix_core.triage.classes import Class
from tests.references import DOCS, MANUAL, answered, contexts, first_words

ROOT = DOCS.parent


@pytest.fixture(autouse=True)
def shipped(home, monkeypatch):
    monkeypatch.delenv("OPMATRIX_SHIPPED")


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S)


def assert_shows(shown, printed):
    """Lines may be left out. Only first words count, since figures and hardware vary."""
    real = iter(first_words(printed))
    assert all(word in real for word in first_words(shown)), printed


def test_the_shipped_answers_are_the_ones_shown():
    for page in MANUAL:
        assert page.read_text() == answered(page.read_text()), "run: python -m tests.references"


@pytest.mark.parametrize("name", ["guide-kernel.md", "your-code.md", "scan.md", "decisions.md"])
def test_the_python_examples_run(name, capsys, tmp_path):
    torch.manual_seed(0)
    names = {}
    for number, (language, code) in enumerate(blocks(DOCS / name)):
        if language == "python":
            (file := tmp_path / f"train{number}.py").write_text(code)
            exec(compile(code, file, "exec"), names)
        elif language == "text":
            assert_shows(code, capsys.readouterr().out)

    def opmatrix_check(*arguments):
        check(*arguments).assert_valid()

    for test in (value for key, value in names.items() if key.startswith("test_")):
        test(*[opmatrix_check] * len(inspect.signature(test).parameters))


def test_the_training_guides_scan_fails_and_passes_once_its_advice_is_followed(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    codes = []
    for language, code in blocks(DOCS / "guide-training.md"):
        if language == "console":
            command, shown = code.split("\n", 1)
            result = cli(*shlex.split(command)[2:])
            assert_shows(shown, result.stdout)
            assert all(line in result.stdout for line in re.findall(r"At .*", shown))
            codes.append(result.exit_code)
    assert codes == [1, 0]


def test_every_command_and_option_in_an_example_exists():
    flags = {
        context.command_path: {x for one in context.command.params for x in one.opts}
        | {x for one in context.command.params for x in one.secondary_opts}
        for context in contexts()
    }
    examples = "\n".join(code for page in MANUAL for _, code in blocks(page))
    lines = re.findall(r"^(?:\$ )?(opmatrix .*?)(?: -- .*| [#&>].*)?$", examples, re.M)
    assert len(lines) > 50
    for line in lines:
        command = max((path for path in flags if f"{line} ".startswith(f"{path} ")), key=len)
        assert set(re.findall(r" (--?[a-z][-a-z]*)", line)) <= flags[command], line


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("verdicts.md", list(Verdict)),
        ("triage.md", list(Class)),
        ("your-code.md", list(inspect.signature(check).parameters)[3:]),
        ("scan.md", [*HAZARDS, *inspect.signature(scan).parameters]),
    ],
)
def test_every_verdict_class_hazard_and_python_option_is_described(name, words):
    page = (DOCS / name).read_text()
    assert [word for word in words if not re.search(f"`{word}[`=]", page)] == []


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^-\w ]", "", text).lower().replace(" ", "-") for text in headings}

    broken = []
    for page in (*MANUAL, ROOT / "CHANGELOG.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / file if file else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_every_listed_fault_has_a_script():
    ids = re.findall(r"`([0-9a-f]{10}-\w+)`", (DOCS / "faults.md").read_text())
    assert len(ids) > 30
    with Client() as client:
        for id in ids:
            compile(client.repro(id), id, "exec")
