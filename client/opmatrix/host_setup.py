"""What the commands that start runners have in common."""

import logging
import signal

import click

from opmatrix import options
from opmatrix.output import say

device_options = options.together(
    options.names("--device", "devices", help="cpu, cuda or cuda:N. Default: all of them."),
    options.names("--backend", "backends", help="Offer only these. Default: all installed."),
)
runner_options = options.together(
    click.option(
        "--runners",
        type=click.IntRange(1, 1024),
        help="Processes for each device. Default: as many as cores and memory allow.",
    ),
    click.option(
        "--case-timeout",
        "case_seconds",
        type=click.FloatRange(0, min_open=True),
        default=180,  # a kernel that PyTorch compiles at first use can take a minute
        show_default=True,
        metavar="SECONDS",
        help="A case that takes longer counts as hung.",
    ),
)


def stop_on_signals() -> None:
    """SIGTERM and a closed terminal raise KeyboardInterrupt, and so hand work back like Ctrl-C."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)


class _Plain(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record), err=True)


def show_warnings() -> None:
    """Prints logged warnings as plain lines, for a command that a person watches."""
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[_Plain()])
