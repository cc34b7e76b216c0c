"""The commands and settings in docker-compose.yml, run as plain processes on loopback."""

import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import yaml

from opmatrix import Client
from tests.servers import PATIENCE, Redis, eventually, free_port

COMPOSE = (Path(__file__).parents[2] / "docker-compose.yml").read_text()
SECRETS = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "WORKER_TOKEN")


def services(variables, addresses):
    """As Compose fills them in, with each container's address replaced by one on this host."""
    text = re.sub(
        r"\$\{(\w+):(?:\?[^}]*|-([^}]*))\}", lambda m: m[2] or variables[m[1]], COMPOSE
    ).replace("$$", "$")
    for inside, here in addresses.items():
        assert inside in text
        text = text.replace(inside, here)
    return yaml.safe_load(text)["services"]


def test_no_secret_has_a_default_and_no_port_is_public_by_default():
    for name in SECRETS:
        assert set(re.findall(rf"\$\{{{name}(..)", COMPOSE)) == {":?"}
    described = services(dict.fromkeys(SECRETS, "x"), {}).values()
    ports = [port for service in described for port in service.get("ports", [])]
    assert {port.partition(":")[0] for port in ports} == {"127.0.0.1"}


def test_compose_commands_make_a_working_fleet(postgres, postgres_url, processes, tmp_path):
    redis, port = Redis(), free_port()
    values = (postgres.password, redis.password, secrets.token_hex(24))
    compose = services(
        dict(zip(SECRETS, values, strict=True)),
        {
            "postgres:5432/opmatrix": postgres_url.rpartition("@")[2],
            "redis:6379": f"127.0.0.1:{redis.port}",
            "service:8470": f"127.0.0.1:{port}",
            "0.0.0.0": "127.0.0.1",
            "8470": str(port),
        },
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}"}  # as Docker may pass in

    def environment(name):
        return {
            "OPMATRIX_HOME": str(tmp_path / name),
            "PATH": path,
            **proxy,
            **compose[name]["environment"],
        }

    def succeeds(name, command):
        done = subprocess.run(command, env=os.environ | environment(name), capture_output=True)
        print(done.stderr.decode())
        return done.returncode == 0

    def healthy(name):
        kind, *test = compose[name]["healthcheck"]["test"]
        return succeeds(name, ["sh", "-c", *test] if kind == "CMD-SHELL" else test)

    def start(name, *more):
        program, *arguments = compose[name]["command"]
        assert program == "opmatrix"
        return processes.start(*arguments, *more, **environment(name))

    where = ["--port", str(redis.port), "--bind", "127.0.0.1"]
    redis.command = lambda: [*compose["redis"]["command"], *where]
    with redis:
        for _ in range(2):  # it runs again at each `docker compose up`
            assert succeeds("migrate", compose["migrate"]["command"])
        assert not healthy("service")
        assert not healthy("worker-cpu")
        start("service").await_output("listening")
        worker = start("worker-cpu", "--backend", "torch", "--runners", 1)
        worker.await_output('"ready"')
        assert healthy("service")
        eventually(lambda: healthy("worker-cpu"))

        admin = (tmp_path / "service" / "token").read_text().strip()
        with Client(f"http://127.0.0.1:{port}", admin) as client:
            client.wait(client.submit(ops=["neg"], depth="quick").id, timeout=PATIENCE)
            assert client.ask("neg", "bf16", "cpu", "backward").verdict == "valid"
