"""`paceline serve`."""

import logging
import os
import re
from importlib.util import find_spec
from pathlib import Path

import click

from paceline.cli.options import LOCATION, PATH, echo, json_option, print_json
from paceline.cli.score import model_options
from paceline.config import kinds
from paceline.errors import InputError, describe_os_error
from paceline.storage import Location


@click.command(
    short_help="Answer HTTP requests with a model's scores.", epilog="Example: paceline serve exports --port 8000"
)
@click.argument("path", type=LOCATION, metavar="DIR")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Any address other than loopback needs a token.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on. With 0, a free one is chosen.",
)
@click.option(
    "--token-file",
    type=PATH,
    metavar="FILE",
    help="A file with the token that clients must send.  [default: $PACELINE_TOKEN]",
)
@click.option("--tls-cert", type=PATH, metavar="FILE", help="Use HTTPS, with the certificate chain in this PEM file.")
@click.option(
    "--tls-key",
    type=PATH,
    metavar="FILE",
    help="The certificate's private key.  [default: read from the --tls-cert file]",
)
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    default=1,
    show_default=True,
    help="How many processes answer requests. They share one copy of the embedding tables.",
)
@click.option(
    "--graph",
    type=LOCATION,
    metavar="DATA",
    help="For a graph model, the graph to answer from.  [default: the one that a run trained on]",
)
@click.option(
    "--job",
    type=PATH,
    metavar="MODEL.py",
    help="The file that defines the model, if it is your own graph or federated model.",
)
@model_options
@json_option
def serve(
    path: Location,
    host: str,
    port: int,
    token_file: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    workers: int,
    graph: Location | None,
    job: Path | None,
    checkpoint: str | None,
    base: tuple[Location, ...],
    as_json: bool,
) -> None:
    """Serve the export in DIR: POST /predict takes raw rows or JSON records. There are also /health and /metrics.

    If DIR is a folder of exports, the newest complete one is served. The server switches to each new export without
    failing a request.
    """
    if not all(map(find_spec, ("uvicorn", "httptools", "prometheus_client"))):
        raise InputError("serve needs an HTTP server. In paceline's source folder, run: pip install -e '.[serve]'")
    from paceline.serving import running
    from paceline.serving.access import Access, bound
    from paceline.serving.served import ServedModel
    from paceline.serving.server import LOG_FORMAT

    def announce(address: str, served: ServedModel) -> None:
        logging.basicConfig(format=LOG_FORMAT)
        logging.getLogger("paceline").setLevel(logging.INFO)
        if as_json:
            print_json({"address": address} | served.about())
        else:
            echo(f"Serving the {served.job} model after step {served.step:,} at {address}/predict")

    access = Access(_token(token_file), *(None if file is None else str(file) for file in (tls_cert, tls_key)))
    given = {name: kinds.location(each) for name, each in (("graph", graph), ("job", job)) if each}
    with bound(host, port, access.token is not None) as listener:
        running.serve(listener, access, (path, checkpoint, base), workers, announce, given)


def _token(file: Path | None) -> str | None:
    """It is never an argument, which other users could read in the list of processes."""
    try:
        token = os.environ.get("PACELINE_TOKEN") if file is None else file.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise InputError(f"Cannot read --token-file {describe_os_error(error)} Check the path.") from None
    if token is not None and not re.fullmatch(r"\s*[!-~]{16,1024}\s*", token):
        raise InputError(
            f"The token in {file or 'PACELINE_TOKEN'} must be 16 to 1,024 ASCII characters, with no spaces. "
            "`openssl rand -hex 32` makes one."
        )
    return token and token.strip()
