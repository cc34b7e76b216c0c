"""How long the dashboard's pages take with every op on many targets. The results are made up.

python -m benchmarks.pages 700 30
"""

import argparse
import shutil
import statistics
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from playwright.sync_api import Page, sync_playwright

from benchmarks.service_scale import outcomes, timed
from opmatrix import Client
from opmatrix_core.matrix import LARGEST_PAGE
from opmatrix_core.nouns import DIRECTIONS, Target
from opmatrix_core.opinfo_names import NAMES
from opmatrix_core.outcomes import Claim
from opmatrix_core.settings import Settings
from opmatrix_core.spelling import ARCHS
from opmatrix_service.db.store import Store
from opmatrix_service.pages.publishing import publish
from opmatrix_service.server import running
from tests import made_up

REPEATS = 3
FAULTY = 20  # one op in this many fails in backward, on every target
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def load(store: Store, ops: list[str], targets: list[Target]) -> None:
    claimed = {"claim": Claim(supported=True)}
    for target in targets:
        cells = (
            made_up.cell(*found, op=op, target=target, direction=way, job="sweep")
            for n, op in enumerate(ops)
            for way in DIRECTIONS
            for found in [outcomes(n % FAULTY == 0 and way == "backward")]
        )
        made_up.put(store, *(cell.model_copy(update=claimed) for cell in cells))


def painted(page: Page, address: str) -> float:
    """Seconds from asking for a page until Chromium has drawn it."""
    page.goto("about:blank")
    start = time.perf_counter()
    page.goto(address)
    page.evaluate(PAINTED)
    return time.perf_counter() - start


def median_ms(seconds: list[float]) -> str:
    return f"{statistics.median(seconds) * 1000:,.0f} ms"


def measure(folder: Path, ops: list[str], targets: list[Target]) -> None:
    settings = Settings(folder)
    with closing(Store(settings)) as store:
        load(store, ops, targets)
    paths = {
        "matrix": "/",
        "matrix, searched": "/?search=norm",
        "matrix, one verdict": "/?verdict=limited",
        "matrix, an untested arch": "/?arch=K80",
        "faults": "/faults",
        "cell": f"/cell?op={ops[0]}&dtype=bf16&target={targets[0].key}&direction=backward",
        "triage": "/triage",
        "diff of two archs": f"/diff?a={targets[0].arch}&b={targets[-1].arch}",
        "audit": "/audit",
    }
    with (
        running(settings) as url,
        httpx.Client(base_url=url, timeout=600) as http,
        sync_playwright() as playwright,
    ):
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        print("| page | CPU | reply | drawn | sent |\n|---|---|---|---|---|")
        for name, path in paths.items():
            sent = http.get(path).raise_for_status().num_bytes_downloaded
            start = time.process_time()  # the service is a thread of this process
            reply = median_ms([timed(partial(http.get, path)) for _ in range(REPEATS)])
            cpu = f"{(time.process_time() - start) / REPEATS * 1000:,.0f} ms"
            drawn = median_ms([painted(page, url + path) for _ in range(REPEATS)])
            print(f"| {name} | {cpu} | {reply} | {drawn} | {sent / 1000:,.0f} kB |", flush=True)
        with Client(settings=settings) as client:
            start = time.perf_counter()
            index = publish(folder / "site", client, {"limit": LARGEST_PAGE})
            written = time.perf_counter() - start
        drawn = median_ms([painted(page, index.as_uri()) for _ in range(REPEATS)])
        print(f"A static copy is written in {written:.1f} s, and its matrix is drawn in {drawn}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", type=int)
    parser.add_argument("targets", type=int)
    size = parser.parse_args()
    ops = [*sorted(NAMES), *(f"op_{n}" for n in range(size.ops))][: size.ops]
    targets = [
        made_up.GPU.model_copy(update={"arch": ARCHS[-1 - n % 10], "cuda": f"12.{n // 10}"})
        for n in range(size.targets)
    ]
    with TemporaryDirectory() as folder:
        measure(Path(folder), ops, targets)


if __name__ == "__main__":
    main()
