"""Failures that are explained to the user. Any other exception is a bug and gets a traceback."""


class PacelineError(Exception):
    """A job could not go on. The message names the cause and the remedy."""

    exit_status = 1


class InputError(PacelineError, ValueError):
    """A setting, a data file or a stored run cannot be used."""

    exit_status = 2


def describe_os_error(error: OSError) -> str:
    place = f"{error.filename}: " if error.filename else ""
    return f"{place}{error.strerror or error}."
