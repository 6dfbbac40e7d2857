"""Failures that are explained to the user. Any other exception is a bug and gets a traceback."""

import errno
import re
import warnings

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MIRROR_FOLDER = ".bucket"  # See `mirrors`.

_MIRRORED = re.compile(rf"/\S*?/{re.escape(MIRROR_FOLDER)}/(s3|gs)/")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class PacelineError(Exception):
    """A job could not go on. The message names the cause and the remedy."""

    exit_status = 1


class InputError(PacelineError, ValueError):
    """A setting, a data file or a stored run cannot be used."""

    exit_status = 2


class Stopped(PacelineError):
    """The job was asked to stop, and has saved its state."""

    exit_status = 130


class Left(Stopped):
    """A member was asked to stop, and has handed its work over to a job that goes on."""

    exit_status = 0


class UserCodeError(PacelineError):
    """The user's own code raised. The message is its traceback."""


class BadRow(InputError):
    """One row cannot be read, though others may."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.fault} Mend the row, or pass --bad-rows skip to skip and count such rows."


def with_urls(text: str) -> str:
    """Name each place in a bucket by its URL, and not by the local folder that mirrors it."""
    return _MIRRORED.sub(r"\1://", text) if MIRROR_FOLDER in text else text


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal. Names and cells from users' files may hold them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], with_urls(text))


def warn_of_data(text: str) -> None:
    text = printable(text.removeprefix("Warning: "))
    warnings.warn_explicit(text, UserWarning, "paceline", 0)  # No line of ours is to blame.


def describe_os_error(error: OSError) -> str:
    place = f"{error.filename}: " if error.filename else ""
    return f"{place}{error.strerror or error}."


def for_a_script(error: Exception) -> Exception:
    """Reword an error's advice for a user's loop, which has no --resume and no --out."""
    if isinstance(error, PacelineError):
        text = re.sub(r"(Go on with|Add) --resume( to go on)?", "Run the script again to go on", str(error))
        text = text.replace("add --resume", "run the script again").replace("--resume", "resuming")
        error.args = (re.sub(r"in a new run: --from .*?\.(?= |$)", "with another out.", text).replace("--out", "out"),)
    return error
