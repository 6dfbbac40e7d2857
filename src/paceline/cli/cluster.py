"""`paceline cluster`."""

from typing import Any

import click

from paceline.cli.options import json_option, print_json, setting_flags


@click.group()
def cluster() -> None:
    """Run servers by themselves."""


@cluster.command()
@click.option("--servers", type=click.IntRange(1, 1024), default=1, show_default=True, help="How many.")
@setting_flags(["listen", "advertise", "keys"])
@json_option
def start(servers: int, as_json: bool, **network: Any) -> None:
    """Start servers for library clients, print their address, and serve until interrupted."""
    from paceline.library import service

    with service.start(servers, **network) as running:
        if as_json:
            print_json({"address": running.address, "processes": running.processes})
        else:
            click.echo(running.address)
        click.echo("Serving. Clients pass that address to paceline.connect. Ctrl-C stops the servers.", err=True)
        running.wait()
