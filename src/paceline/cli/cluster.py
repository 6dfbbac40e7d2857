"""`paceline cluster`."""

from typing import Any

import click

from paceline.cli.options import echo, given_flags, json_option, print_json, setting_flags


@click.group()
def cluster() -> None:
    """Run servers by themselves, or add a member to a running job."""


@cluster.command()
@click.option(
    "--servers", type=click.IntRange(1, 1024), default=1, show_default=True, help="How many servers to start."
)
@click.option(
    "--replicas",
    type=click.IntRange(1, 2),
    default=1,
    show_default=True,
    help="How many copies of each server to keep. With 2, the loss of one loses nothing.",
)
@setting_flags(["listen", "advertise", "keys"])
@json_option
def start(servers: int, as_json: bool, **network: Any) -> None:
    """Start servers for library clients, print their address, and serve until interrupted."""
    from paceline.library import service

    with service.start(servers, **network) as running:
        if as_json:
            print_json({"address": running.address, "processes": running.processes})
        else:
            echo(running.address)
        echo("Serving. Clients pass that address to paceline.connect. Ctrl-C stops the servers.", err=True)
        running.wait()


@cluster.command(short_help="Add a worker or a server to a running job.")
@click.argument("target", metavar="RUN|ADDRESS")
@click.option(
    "--role",
    type=click.Choice(["worker", "server", "standby"]),
    default="worker",
    show_default=True,
    help="What the new process does.",
)
@click.option("--data", multiple=True, metavar="DATA", help="The training data, if it has another path here.")
@setting_flags(["valid", "test", "threads", "device", "listen", "advertise", "keys"])
@json_option
def join(target: str, role: str, as_json: bool, **own: Any) -> None:
    """Work for a running job until it ends. SIGTERM makes this member hand over and leave.

    ADDRESS is the content of the file RUN/.ticket. A server can also join at the address that `paceline cluster start`
    prints.
    """
    from paceline.cli.display import Display, summary_lines
    from paceline.config.sources import read_values
    from paceline.launch import join

    with Display() as display:
        summary = join.join(target, role, read_values(given_flags(own)), display.observe)
    if as_json:
        print_json(summary)
    else:
        echo("\n".join(summary_lines(summary)))
