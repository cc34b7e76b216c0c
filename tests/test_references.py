import re

import httpx
import pytest

from opmatrix_core.settings import Settings
from tests import references
from tests.made_up import Device


@pytest.mark.parametrize("page", references.PAGES)
def test_the_reference_names_every_real_command_option_route_and_field_and_no_other(page):
    def names(text):
        return re.findall(r"^### .*|`[A-Z]+ /[^`]*|`[-\w]+", text, re.MULTILINE)

    current = (references.DOCS / page).read_text()
    assert names(current) == names(references.written(page)), "run: python -m tests.references"


def test_the_tables_are_those_of_the_code():
    page = (references.DOCS / "tables.md").read_text()
    assert page == references.written("tables.md"), "run: python -m tests.references"


def test_every_setting_is_in_the_reference():
    page = (references.DOCS / "cli.md").read_text()
    assert [n for n in Settings.__dataclass_fields__ if f"`OPMATRIX_{n.upper()}`" not in page] == []


def test_the_http_examples_work(server, settings, sqlite_store):
    page = (references.DOCS / "http.md").read_text()
    device = Device(sqlite_store, ops=["einsum", "addmm"])
    headers = {"Authorization": f"Bearer {settings.token_for(server)}"}
    with httpx.Client(base_url=server, headers=headers, trust_env=False) as http:
        json = {"Content-Type": "application/json"}
        job = http.post("/api/v1/jobs", content=re.search(r"-d '(.*)'", page)[1], headers=json)
        device.drain()
        assert http.get(f"/api/v1/jobs/{job.json()['id']}").json()["state"] == "finished"
        question = re.search(r'"\$OPMATRIX_URL(/api/v1/support.*)"', page)[1]
        assert http.get(question).json()["verdict"] == "valid"
