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
@click.option(
    "--site", metavar="NAME", help="Make a key for a federated site instead. By default it is written to NAME.key."
)
@click.option(
    "--keys",
    "keyring",
    metavar="FILE",
    help="With --site, the coordinator's key file. It is created if it does not exist.",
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


@keys.command(short_help="At a federated site, make its own key.")
@click.argument("name")
@click.option("--out", type=PATH, metavar="FILE", help="Where to write the private key.  [default: NAME.key]")
@json_option
def site(name: str, out: Path | None, as_json: bool) -> None:
    """Write the private key of the site NAME, and beside it the public half, for the coordinator."""
    from paceline.federated.keyring import make_site_key

    public = make_site_key(name, path := out or Path(f"{name}.key"))
    if as_json:
        print_json({"keys": str(path), "public": str(public)})
    else:
        echo(f"Wrote {path}, which must never leave this site. Send {public} to the coordinator.")


@keys.command(short_help="At the coordinator, admit sites by their public keys.")
@click.argument("files", type=PATH, nargs=-1, metavar="NAME.pub...")
@click.option(
    "--keys", "keyring", metavar="FILE", help="The coordinator's key file. It is created if it does not exist."
)
@click.option(
    "--roster",
    type=PATH,
    default="roster.json",
    show_default=True,
    metavar="FILE",
    help="Where to write the list of public keys, which you then give to the sites.",
)
@json_option
def add(files: tuple[Path, ...], keyring: str | None, roster: Path, as_json: bool) -> None:
    """Admit the sites whose public keys these are, and write the roster of all public keys, which every site needs."""
    from paceline.federated.keyring import Keyring

    added = [Keyring(keyring).add_public(file) for file in files]
    fingerprint = Keyring(keyring).write_roster(roster)
    if as_json:
        print_json({"added": added, "roster": str(roster), "fingerprint": fingerprint})
    else:
        echo(f"Wrote {roster}, which holds no secret. Send it to every site. Its fingerprint is {fingerprint}.")
        echo(f"The sites in {Keyring(keyring).path} are now {', '.join(Keyring(keyring).names())}.")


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
