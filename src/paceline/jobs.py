"""The registry of jobs. It is the only place where the core learns a job's name."""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from paceline.errors import InputError

if TYPE_CHECKING:
    from paceline.config.schema import Settings
    from paceline.trainer.job_type import JobType


class Entry(NamedTuple):
    job_type: str
    settings: str  # Named apart, so that the command can list its flags without importing the compiler.


BUILT_IN = {
    "ctr": Entry("paceline.models.ctr.job:CtrJob", "paceline.models.ctr.settings:CtrSettings"),
    "linear": Entry("paceline.models.linear.job:LinearJob", "paceline.models.linear.settings:LinearSettings"),
    "retrieval": Entry(
        "paceline.models.retrieval.job:RetrievalJob", "paceline.models.retrieval.settings:RetrievalSettings"
    ),
    "graph": Entry("paceline.models.graph.job:GraphJob", "paceline.models.graph.settings:GraphSettings"),
    "federated": Entry("paceline.federated.job:FederatedJob", "paceline.federated.settings:FederatedSettings"),
    "module": Entry("paceline.models.pytorch.job:ModuleJob", "paceline.models.pytorch.settings:ModuleSettings"),
    "loop": Entry("paceline.models.loop.job:LoopJob", "paceline.models.loop.settings:LoopSettings"),
}
DEFAULT = "ctr"
USERS_OWN = "module"  # which users name by their JOB.py
USERS_LOOP = "loop"  # which their script starts, with paceline.Loop
USERS_CODE = (USERS_OWN, USERS_LOOP)
NAMED = tuple(name for name in BUILT_IN if name not in USERS_CODE)

_ENTRY_POINT_GROUP = "paceline.jobs"


@cache
def installed() -> dict[str, str]:
    """Return the jobs that other packages register, each with the place of its `JobType`."""
    from importlib.metadata import entry_points  # It takes a noticeable time, and most commands never need it.

    return {each.name: each.value for each in entry_points(group=_ENTRY_POINT_GROUP) if each.name not in BUILT_IN}


def known_name(value: Any) -> str:
    if (name := str(value).lower()) in BUILT_IN or (name := str(value)) in installed():
        return name
    remedy = "For a file of your own, write source" if name.endswith(".py") else "Install the package that provides it"
    raise ValueError(f"one of {', '.join([*BUILT_IN, *installed()])}. {remedy}")


@cache
def job_type(name: str) -> "JobType[Any]":
    found: JobType[Any] = resolve_name(BUILT_IN[name].job_type)() if name in BUILT_IN else _installed_job(name)
    return found


def _installed_job(name: str) -> Any:
    place = installed()[name]
    try:
        job = resolve_name(place)()
        job.settings.declared()
    except Exception as error:
        raise InputError(
            f"The job {name} cannot be loaded from {place}. {type(error).__name__}: {error}. "
            f"Mend its package, or its entry point in {_ENTRY_POINT_GROUP}."
        ) from error
    return job


def settings_class(name: str) -> "type[Settings]":
    found: type[Settings] = resolve_name(BUILT_IN[name].settings) if name in BUILT_IN else job_type(name).settings
    return found
