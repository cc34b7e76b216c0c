"""Times whole jobs and questions beside plain PyTorch, each from process start to stored verdicts.

    python benchmarks/end_to_end.py cpu|cuda [--rounds 2]

Both sides begin with empty kernel caches, so the first round is cold and later ones are warm.
Both use all cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import opmatrix

OPMATRIX = [sys.executable, "-m", "opmatrix"]
PLAIN = [sys.executable, str(Path(__file__).with_name("plain_loop.py"))]
ONE_OP = "softmax"


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def command(*words: str) -> Callable[[], str]:
    return partial(subprocess.check_output, words, stderr=subprocess.DEVNULL, text=True)


def report(what: str, theirs: float, ours: float) -> None:
    print(f"{what}: plain {theirs:.2f} s, ours {ours:.3f} s, {theirs / ours:.1f}x", flush=True)


def on_a_warm_worker(device: str, arch: str, ops: list[str], loop: float) -> None:
    """`loop` is the plain loop's time without its imports."""
    up = [*OPMATRIX, "up", "--port", "0", "--device", device, "--backend", "torch"]
    with subprocess.Popen(up, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as host:
        try:
            assert host.stdout
            url = next(line for line in host.stdout if "is up at" in line).split()[4].rstrip(".")
            with opmatrix.Client(url) as client:

                def job(ops: list[str], depth: str = "quick") -> None:
                    done = client.wait(client.submit(ops=ops, archs=[arch], depth=depth).id)
                    assert done.state == "finished"

                job(["add"])
                report("the same ops, imports done", loop, seconds(partial(job, ops)))
                script = seconds(command(*PLAIN, device, ONE_OP))
                report("one op, Python", script, seconds(partial(job, [ONE_OP]), 5))
                report(
                    "one op, standard depth", script, seconds(partial(job, [ONE_OP], "standard"))
                )
                submit = ["submit", "--op", ONE_OP, "--arch", arch, "--depth", "quick", "--wait"]
                report("one op, CLI", script, seconds(command(*OPMATRIX, *submit), 3))
        finally:
            host.terminate()


def main(device: str, rounds: int) -> None:
    arch = "cpu"
    if device == "cuda":
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        arch = subprocess.check_output(query, text=True).split()[0]
    with tempfile.TemporaryDirectory() as home:
        os.environ["OPMATRIX_HOME"] = home
        caches = [f"{name}={home}" for name in ("PYTORCH_KERNEL_CACHE_PATH", "CUDA_CACHE_PATH")]
        run = [*OPMATRIX, "run", "--arch", arch, "--depth", "quick"]
        for number in range(rounds):
            start = time.perf_counter()
            plain = json.loads(command("env", *caches, *PLAIN, device)())
            loop, ops = time.perf_counter() - start, plain.pop("ops")
            print(f"the plain loop, over {len(ops)} ops: {plain}")
            state = "warm" if number else "cold"
            same = command(*run, *(f"--op={op}" for op in ops))
            report(f"the same ops, {state}", loop, seconds(same))
        ask = command(*OPMATRIX, "ask", "add", "--arch", arch)
        report("ask", seconds(command(sys.executable, "-c", "import torch"), 3), seconds(ask, 5))
        on_a_warm_worker(device, arch, ops, plain["seconds"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=2)
    main(**vars(parser.parse_args()))
