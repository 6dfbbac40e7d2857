"""`paceline keys`."""

from pathlib import Path

import click

from paceline.cli.options import PATH, echo, json_option, print_json


@click.group()
def keys() -> None:
    """Make the keys that a job needs between machines."""


@keys.command()
@click.argument("file", type=PATH, required=False)
@click.option("--out", type=PATH, hidden=True)
@click.option("--site", metavar="NAME", help="Write a federated site's own key instead, by default to NAME.key.")
@click.option(
    "--keys", "keyring", metavar="FILE", help="With --site: the coordinator's key file, which is made if need be."
)
@json_option
def new(file: Path | None, out: Path | None, site: str | None, keyring: str | None, as_json: bool) -> None:
    """Write a key file: FILE, or where PACELINE_KEYS points, or ~/.config/paceline/keys."""
    from paceline.federated.keyring import Keyring
    from paceline.transport.keys import create

    if site is None:
        create(path := file or out or Keyring(keyring).path)
    else:
        Keyring(keyring).add(site, path := file or out or Path(f"{site}.key"))
    if as_json:
        print_json({"keys": str(path)})
    else:
        echo(f"Wrote {path}. Copy it to {'that site' if site else 'every machine of the job'}, and to nobody else.")


@keys.command()
@click.argument("site")
@click.option("--keys", "keyring", metavar="FILE", help="The coordinator's key file.")
@json_option
def revoke(site: str, keyring: str | None, as_json: bool) -> None:
    """Shut a federated SITE out, at once, even during a run."""
    from paceline.federated.keyring import Keyring

    Keyring(keyring).revoke(site)
    if as_json:
        print_json({"revoked": site})
    else:
        echo(f"The key of {site} no longer works.")
