"""The pages as a fleet has them: on Postgres and Redis, behind a TLS proxy, with two hosts."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing, suppress

import pytest
from playwright.sync_api import expect

from opmatrix import Client
from opmatrix_core.settings import Settings
from opmatrix_service.server import running
from tests.servers import Server, missing
from tests.service.pages.browsing import follow, opened, press
from tests.service.triage.test_queue import install_backend
from tests.worker.processes import Processes

NAME = "dashboard.localhost"  # which a browser takes for loopback without asking anyone

# The `location` is the one in docs/operations.md.
CONFIGURATION = """
daemon off; master_process off; pid pid; events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {
    listen 127.0.0.1:%d ssl; ssl_certificate certificate; ssl_certificate_key key;
    location / {
      proxy_pass %s;
      client_max_body_size 0;
      proxy_set_header Host $http_host;
      proxy_set_header X-Forwarded-For $remote_addr;
      proxy_set_header X-Forwarded-Proto $scheme;
    }
  }
}
"""


class Proxy(Server):
    def __init__(self, service):
        self.program = shutil.which("nginx") or shutil.which("/usr/sbin/nginx") or missing("nginx")
        super().__init__()
        self.url = f"https://{NAME}:{self.port}"
        (self.folder / "nginx.conf").write_text(CONFIGURATION % (self.port, service))
        signing = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={NAME}".split()
        files = ["-keyout", "key", "-out", "certificate"]
        subprocess.run([*signing, *files], cwd=self.folder, check=True, capture_output=True)

    def command(self):
        return [self.program, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]

    def answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


@pytest.fixture
def deployed(browser, postgres_url, redis_url, tmp_path, monkeypatch):
    """A browser at the proxy, and an admin's client."""
    monkeypatch.setenv("OPMATRIX_DATABASE_URL", postgres_url)
    monkeypatch.setenv("OPMATRIX_BROKER_URL", redis_url)
    monkeypatch.setenv("OPMATRIX_ALLOWED_HOSTS", NAME)
    with ExitStack() as stack:
        service = stack.enter_context(running(Settings.from_env(os.environ)))
        proxy = stack.enter_context(Proxy(service))
        environment = os.environ | install_backend(tmp_path) | {"OPMATRIX_URL": service}
        hosts = stack.enter_context(closing(Processes(tmp_path, environment)))
        options = ("--device", "cpu", "--backend", "moody", "--runners", 1)
        for worker in [hosts.start("worker", *options, "--name", h, MOODY_HOST=h) for h in "ab"]:
            worker.await_output('"ready"')
        page = stack.enter_context(opened(browser, proxy.url, ignore_https_errors=True))
        yield page, stack.enter_context(Client(service))


def test_a_flake_is_found_and_replayed_on_two_hosts_through_the_proxy(deployed):
    page, admin = deployed
    assert page.goto("/").status == 401
    expect(page.locator("pre").last).to_contain_text(f"OPMATRIX_URL=https://{NAME}")
    token = admin.create_token("mine", "submit")
    with Client(admin.url, token.secret) as mine:
        page.goto(mine.sign_in().path)
    (cookie,) = page.context.cookies()
    assert cookie["secure"]

    page.goto("/jobs/new?ops=fickle&backends=moody&host=a")
    press(page, "Submit")
    follow(page, "forward: wrong")
    follow(page, "Triage this failure")
    page.get_by_label("times on each host").fill("4")
    page.get_by_role("button", name="Replay").dblclick()
    cause = page.locator("#cause")
    expect(cause).to_contain_text("5 of 9 runs")
    expect(page.get_by_label("Evidence").locator(".badge")).to_have_text("flaky")
    for host in "ab":
        runs = cause.locator("li", has_text=f"inputs, on {host}")
        for result in ("passed", "failed"):
            expect(runs.get_by_role("link", name=result)).to_have_count(2)
    runs.get_by_role("link", name="passed").first.click()
    expect(page.get_by_label("Progress")).to_contain_text("on host b")

    for section in ("Matrix", "Faults", "Workloads", "Triage", "Jobs", "Diff", "Audit", "Fleet"):
        with page.expect_response(re.compile(r":\d+/\w*$")) as reply:
            page.get_by_label("Sections").get_by_role("link", name=section).click()
        assert reply.value.status == 200, section
    expect(page.locator(".head")).to_contain_text("2 of 2 workers online")

    form = page.context.new_page()
    form.goto("/jobs/new?ops=steady&backends=moody")
    admin.revoke_token(token.id)
    press(form, "Submit")
    expect(form.get_by_role("alert")).to_contain_text("no longer signed in")
    expect(form.get_by_label("What you sent")).to_contain_text("steady")
    page.bring_to_front()
    expect(page.get_by_role("status")).to_contain_text("no longer signed in")
