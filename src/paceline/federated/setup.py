"""Resolving a federated run's settings, features and privacy plan from its clients' descriptions."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from paceline.config.sources import Given, build_as, read_values
from paceline.errors import InputError
from paceline.federated import shared_figures
from paceline.federated.column_types import Descriptions, check_same_study
from paceline.federated.encoding import number_names
from paceline.federated.features import as_reference, clients_of, doubts, features_of
from paceline.federated.models import FederatedModel, takes_size
from paceline.federated.privacy import accounting, public_columns, ranges
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.federated.settings import FederatedSettings
from paceline.machine import usable_cores
from paceline.trainer.devices import resolved_devices
from paceline.trainer.job_type import Notify

TABLE_BATCH = 32

_FEW_CLIENTS = 100
_OWN_MODELS_CATEGORY_INPUTS = 32


@dataclass(frozen=True)
class FederatedSetup:
    """Everything that a client needs to take part. `features` also holds the clients' `names` and `rows`."""

    settings: FederatedSettings
    features: dict[str, Any]
    plan: PrivacyPlan | None
    digest: str = ""  # Of the study as real sites get it.

    def described(self) -> dict[str, Any]:
        return {"settings": self.settings.stored(), "features": self.features, "plan": self.plan and asdict(self.plan)}

    @classmethod
    def from_description(cls, info: dict[str, Any]) -> "FederatedSetup":
        return cls(
            build_as(FederatedSettings, read_values(info["settings"])),
            info["features"],
            info["plan"] and PrivacyPlan(**info["plan"]),
        )


def on_machine(settings: FederatedSettings, given: Given) -> FederatedSettings:
    """Choose the device and threads. Fully connected layers on small batches are faster on a CPU."""
    small = settings.model in ("linear", "mlp", "dnn") and settings.device == "auto"
    threads = given.get("threads", max(1, usable_cores() // max(1, settings.workers)))
    return replace(settings, device="cpu" if small else resolved_devices(settings), threads=threads)


def with_category_inputs(settings: FederatedSettings, given: Given) -> FederatedSettings:
    """A user's model has a fixed count of inputs, unless it asks how many there are."""
    is_fixed = settings.has_own_model and "category_inputs" not in given and not takes_size(settings)
    return replace(settings, category_inputs=_OWN_MODELS_CATEGORY_INPUTS) if is_fixed else settings


def with_clients(settings: FederatedSettings, given: Given, count: int) -> FederatedSettings:
    """Resolve the counts that follow from that of the clients."""
    per_round = given.get("per_round", count)
    threshold = given.get("threshold", majority := max(2, per_round // 2 + 1))
    if not settings.quorum <= per_round <= count:
        raise InputError(
            f"--quorum {settings.quorum} must be at most --per-round {per_round}, and that at most the {count} clients."
        )
    if settings.secure_aggregation and per_round < 2:
        raise InputError("--secure-aggregation hides a site among others, and a round has only one. Add sites.")
    if settings.secure_aggregation and not majority <= threshold <= per_round:
        raise InputError(
            f"--threshold is {threshold}, but must be from {majority} to the {per_round} sites of a round. With half "
            "of them or fewer, a coordinator could tell two groups different things, and so unmask a site."
        )
    return replace(settings, clients=count, per_round=per_round, threshold=threshold)


def check_method(settings: FederatedSettings) -> None:
    """Refuse ways of training that do not go together."""
    if settings.optimizer == "job" and not settings.has_own_model:
        raise InputError("--optimizer job needs --model JOB.py. Leave it out.")
    if settings.secure_aggregation and settings.strategy == "median":
        raise InputError(
            "The median needs every site's own update, and --secure-aggregation reveals only their sum. "
            "Give another --strategy."
        )
    if settings.secure_aggregation and settings.compress != "none":
        raise InputError("A masked update cannot be compressed. Leave --compress out, or --secure-aggregation.")
    clips_updates = settings.clip.startswith(("fixed", "adaptive")) and settings.privacy_unit is None
    against_scaffold = {
        "--momentum": settings.momentum,
        "--optimizer job": settings.optimizer == "job",
        f"--clip {settings.clip}": clips_updates,
        "--privacy-unit client": settings.privacy_unit == "client",
    }
    for option in [name for name, is_given in against_scaffold.items() if is_given and settings.strategy == "scaffold"]:
        raise InputError(
            f"SCAFFOLD works out each client's gradient from its plain SGD steps and its whole update, so it cannot "
            f"have {option}. Leave one out."
        )


def check_privacy(settings: FederatedSettings, given: Given) -> None:
    if settings.classes and len(public_columns.declared(settings)) < 2:
        raise InputError("--classes needs two classes or more, with commas between, such as --classes ill,well.")
    if settings.epsilon is None:
        return
    if settings.delta is None or settings.privacy_unit is None:
        raise InputError("--epsilon needs --delta, such as 1e-6, and --privacy-unit client, row or group.")
    if settings.privacy_unit == "group" and not settings.group:
        raise InputError(
            "--privacy-unit group needs --group COLUMN, such as the patient's id. If each patient has one row, give "
            "--privacy-unit row."
        )
    if given.get("clip", "fixed").startswith(("none", "percentile")):
        raise InputError(
            "Privacy needs a bound that does not depend on the data, and a percentile does. "
            "Give --clip fixed:C or adaptive:Q."
        )
    if given.get("buffers") == "average":
        raise InputError("Under privacy no buffer is released, since no noise covers it. Leave buffers=average out.")
    if settings.privacy_unit != "client":
        return
    if settings.strategy == "median":
        raise InputError("The noise is for a sum of updates, and not for their median. Give another --strategy.")
    if given.get("sampling") == "fixed" and not settings.secure_aggregation:
        raise InputError("The accountant covers Poisson sampling, and not a fixed count. Leave sampling=fixed out.")
    if settings.quorum > 1:
        raise InputError("A round that is dropped would tell who was there, so --quorum does not apply. Leave it out.")


def resolve(
    settings: FederatedSettings,
    given: Given,
    described: Descriptions,
    earlier: dict[str, Any] | None,
    spool: Path,
    notify: Notify,
) -> FederatedSetup:
    """Build the setup from each client's description, in client order. `earlier` are the features of a --from run.

    The privacy plan and the columns' statistics are added later.
    """
    has_tables, private = "columns" in next(iter(described.values())), settings.epsilon is not None
    if not any(info["rows"] for info in described.values()):
        raise InputError("No client has any rows. Check the files.")
    if earlier is None:
        features = features_of(described, settings, spool) if has_tables else {}
    elif has_tables != ("columns" in earlier):
        raise InputError(
            f"The --from run was trained on {'its job' if has_tables else 'DATA'}. Give this one the same."
        )
    elif has_tables:
        check_same_study(described, ("the --from run", as_reference(features := earlier)))
    else:
        features = earlier
    for text in doubts(described, features, are_sites=settings.split == "files" or not settings.data):
        notify(f"Warning: {text}")
    features = features | clients_of(described)
    settings = with_clients(settings, given, len(described))
    images, by_client = features.get("columns") == {}, settings.privacy_unit == "client"
    defaults: dict[str, Any] = {
        "model": "mlp" if images else "linear",
        "hidden": (200, 200) if images else (64,),
        "batch": 10 if images else TABLE_BATCH,
    }
    defaults |= {"lr": 0.05, "sampling": "poisson" if by_client and not settings.secure_aggregation else "fixed"}
    defaults |= {"buffers": "local" if private else "average", "clip": private_clip(settings) if private else "none"}
    if settings.strategy == "scaffold":  # A client's variate ages while it waits for its next round.
        defaults |= {"control_weight": 0.8 if settings.per_round < settings.clients else 1.0}
        defaults |= {"server_momentum": 0.5, "average_weights": True}
    if "hidden" in given:
        defaults["model"] = "mlp"
    settings = replace(settings, **{name: value for name, value in defaults.items() if name not in given})
    if settings.weight and (settings.has_own_model or not features.get("columns")):
        raise InputError("--weight needs a table, and a built-in model, whose loss it changes. Leave it out.")
    if settings.classes and "columns" not in features:
        raise InputError("--classes needs DATA. The job's own data has no column of labels. Leave it out.")
    if settings.task == "regression" and "columns" not in features:
        raise InputError("--task needs DATA. With the job's own data, its loss says what is learned. Leave it out.")
    model = FederatedModel(settings, features)
    if settings.has_own_model:
        for text in model.module.validate():
            notify(text)
        features |= model.module.state_dict_features()
    if private and not by_client and not model.is_dense and (layers := model.module.batch_norms()):
        raise InputError(
            f"The layer {layers[0]} normalises over the batch, so one {settings.privacy_unit}'s rows reach the others' "
            "gradients, and cannot be clipped alone. Use GroupNorm or LayerNorm."
        )
    if settings.clip.startswith(("percentile", "adaptive", "fixed")) and not private:
        notify("Clipping without --epsilon steadies training. It gives no privacy.")
    return FederatedSetup(settings, features, None)


def private_clip(settings: FederatedSettings) -> str:
    return "adaptive:0.5" if settings.privacy_unit == "client" else "fixed:1.0"


def needs_ranges(features: dict[str, Any]) -> bool:
    return bool(features.get("columns")) and not features["scaling"].keys() >= {*number_names(features)}


def plan_privacy(
    settings: FederatedSettings, units: float, notify: Notify, with_ranges: bool = False, with_figures: bool = False
) -> PrivacyPlan:
    """`units` is a site's mean count of rows or groups. All sites sample at one rate, so they share one plan."""
    assert settings.epsilon and settings.delta and settings.privacy_unit  # noqa: PT018
    if settings.privacy_unit == "client":
        rate, steps, expected = settings.per_round / settings.clients, 1, float(settings.per_round)
        if settings.secure_aggregation and rate < 1:
            rate = 1.0
            notify("Secure aggregation shows who is in a round, so --per-round lowers no noise.")
        if settings.per_round < _FEW_CLIENTS:
            notify(
                f"Warning: hiding a whole client among {settings.per_round} a round takes overwhelming noise. "
                "To protect people, give --privacy-unit row or group."
            )
    else:
        rate = min(1.0, settings.batch / units)
        steps, expected = settings.local_epochs * round(1 / rate), rate * units
    count = settings.clients if settings.privacy_unit == "client" else units
    if settings.delta * count >= 1:
        notify(
            f"Warning: among {count:,.0f} {settings.privacy_unit}s, delta {settings.delta:g} allows one to be given "
            f"away whole. Give a --delta well under {1 / count:.1g}."
        )
    adaptive = (expected, settings.count_noise) if settings.clip.startswith("adaptive") else None
    questions = ranges.rounds_for(settings.rounds) if with_ranges else {}
    questions |= shared_figures.rounds_for(settings.rounds) if with_figures else {}
    rounds, budget = settings.rounds + sum(questions.values()), (settings.epsilon, settings.delta)
    found = accounting.plan(settings.privacy_unit, budget, rounds, steps, rate, adaptive)
    return replace(found, question_rounds=questions)


def plan_text(plan: PrivacyPlan) -> str:
    steps = f"{plan.steps_per_round:,} noised step{'s' * (plan.steps_per_round > 1)}"
    sample = f"Poisson samples of {plan.sampling_rate:.3g}" if plan.sampling_rate < 1 else f"every {plan.unit}"
    parts = f" ({plan.update_multiplier:.4g} on updates, and a deviation of {plan.count_noise:.3g} on the count)"
    asked = plan.question_rounds
    uses = {"the columns' ranges": asked.get("octaves", 0) + asked.get("ranges", 0), "metrics": asked.get("figures")}
    questions = " and ".join(f"{rounds} on {use}" for use, rounds in uses.items() if rounds)
    return (
        f"Privacy: epsilon {plan.epsilon_budget:g}, delta {plan.delta:g}, for each {plan.unit}, over {plan.rounds:,} "
        f"rounds.\n  A round has {steps} on {sample}, with noise multiplier {plan.noise_multiplier:.4g}"
        f"{parts * bool(plan.count_noise)}."
    ) + f"\n  Of those rounds it spends {questions}." * bool(questions)
