import re
from pathlib import Path

from opmatrix_core.policy import judge
from opmatrix_core.tasks import Task
from opmatrix_kernels.cases import families

DOCS = Path(__file__).parents[3] / "docs"


def test_the_example_op_family_and_backend_work_together(monkeypatch):
    page = {}
    for code in re.findall(r"```python\n(.*?)```", (DOCS / "extending.md").read_text(), re.S):
        exec(code, page)
    family = type("Family", (), {"plans": staticmethod(page["plans"])})
    chosen = families.at("quick") | {"near_one": family}
    monkeypatch.setattr(families, "at", lambda depth: chosen)
    (offer,) = page["offers"]("cpu")
    task = Task(target=offer.target, op=offer.ops[0], dtype="bf16")
    for result in page["run"](task, "cpu", lambda case, stage: None):
        assert [one.family for one in result.outcomes] == ["ordinary", "near_one"]
        assert judge(result.outcomes).verdict == "valid"
