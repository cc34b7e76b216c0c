"""opmatrix probe"""

import click

from opmatrix import host_setup, options
from opmatrix.output import print_json, print_table, say
from opmatrix_core.settings import Settings


@click.command("probe")
@host_setup.device_options
@options.as_json
def command(devices: list[str], backends: list[str], as_json: bool) -> None:
    """Show what this host would offer as a worker. Exits 1 if a device gets known answers wrong."""
    from opmatrix_worker import sizing
    from opmatrix_worker.devices import named
    from opmatrix_worker.host import Host

    host_setup.show_warnings()
    host_setup.stop_on_signals()
    runners = sizing.runners(named(devices))
    with Host(Settings.from_env(), dict.fromkeys(runners, 1), backends) as host:
        nodes = host.probe()
    if as_json:
        print_json(
            [
                {
                    "device": node.device.name,
                    "label": node.device.label,
                    "runners": runners[node.device],
                    "fault": node.fault,
                    "offers": node.ready.offers,
                }
                for node in nodes
            ]
        )
    else:
        rows = [
            (node.device.name, offer.target.key, offer.target, len(offer.ops))
            for node in nodes
            for offer in node.ready.offers
        ]
        print_table(("device", "key", "target", "ops"), rows)
        for node in nodes:
            answers = f"WRONG ({node.fault})" if node.fault else "right"
            say(f"{node.device.name}: known answers {answers}; runners: {runners[node.device]}")
    raise SystemExit(any(node.fault for node in nodes))
