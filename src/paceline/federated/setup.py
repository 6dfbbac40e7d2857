"""Resolving a federated run's settings, features and privacy plan from its clients' descriptions."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from paceline.config.sources import Given, build_as, read_values
from paceline.errors import InputError
from paceline.federated.models import FederatedModel
from paceline.federated.privacy import accounting, public_columns
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.federated.rows import class_mismatch, features_of, read_scaling
from paceline.federated.settings import FederatedSettings
from paceline.machine import usable_cores
from paceline.trainer.devices import resolved_devices
from paceline.trainer.job_type import Notify

TABLE_BATCH = 32

_FEW_CLIENTS = 100


@dataclass(frozen=True)
class FederatedSetup:
    """Everything that a client needs to take part. `features` also holds the clients' `names` and `rows`."""

    settings: FederatedSettings
    features: dict[str, Any]
    plan: PrivacyPlan | None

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


def check_privacy(settings: FederatedSettings, given: Given) -> None:
    if settings.classes and len(public_columns.declared(settings)) < 2:
        raise InputError("--classes needs two classes or more, with commas between, such as --classes ill,well.")
    if settings.epsilon is None:
        return
    if settings.delta is None or settings.privacy_unit is None:
        raise InputError("--epsilon needs --delta, such as 1e-6, and --privacy-unit client, row or group.")
    if settings.privacy_unit == "group" and not settings.group:
        raise InputError("--privacy-unit group needs --group COLUMN, such as the patient's id.")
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
    if given.get("sampling") == "fixed":
        raise InputError("The accountant covers Poisson sampling, and not a fixed count. Leave sampling=fixed out.")
    if settings.quorum > 1:
        raise InputError("A round that is dropped would tell who was there, so --quorum does not apply. Leave it out.")


def resolve(
    settings: FederatedSettings, given: Given, described: dict[str, dict[str, Any]], spool: Path, notify: Notify
) -> FederatedSetup:
    """Build the setup from each client's description, in client order. The privacy plan is added later."""
    first, private = next(iter(described.values())), settings.epsilon is not None
    if not any(info["rows"] for info in described.values()):
        raise InputError("No client has any rows. Check the files.")
    features = (
        features_of(described, read_scaling(settings.scaling, spool, settings) if settings.scaling else None)
        if "columns" in first
        else {}
    )
    if (settings.split == "files" or not settings.data) and (mismatch := class_mismatch(described)):
        notify(f"Warning: {mismatch}. If they mean the same classes, write them in the same way.")
    features |= {"names": list(described), "rows": [info["rows"] for info in described.values()]}
    features["units"] = [info["units"] for info in described.values()]
    images, by_client = features.get("columns") == {}, settings.privacy_unit == "client"
    defaults: dict[str, Any] = {
        "model": "mlp" if images else "linear",
        "hidden": (200, 200) if images else (64,),
        "batch": 10 if images else TABLE_BATCH,
    }
    defaults |= {"lr": 0.05, "per_round": len(described), "sampling": "poisson" if by_client else "fixed"}
    defaults |= {"buffers": "local" if private else "average", "clip": private_clip(settings) if private else "none"}
    if "hidden" in given:
        defaults["model"] = "mlp"
    settings = replace(
        settings, clients=len(described), **{name: value for name, value in defaults.items() if name not in given}
    )
    if settings.weight and (settings.model.endswith(".py") or not features.get("columns")):
        raise InputError("--weight needs a table, and a built-in model, whose loss it changes. Leave it out.")
    if settings.classes and "columns" not in features:
        raise InputError("--classes needs DATA. The job's own data has no column of labels. Leave it out.")
    if not settings.quorum <= settings.per_round <= settings.clients:
        raise InputError(
            f"--quorum {settings.quorum} must be at most --per-round {settings.per_round}, and that at most the "
            f"{settings.clients} clients."
        )
    model = FederatedModel(settings, features)
    if settings.model.endswith(".py"):
        for text in model.module.validate():
            notify(text)
        features |= model.module.state_dict_features()
    if private and not by_client and not model.is_dense and (layers := model.module.batch_norms()):
        raise InputError(
            f"The layer {layers[0]} normalises over the batch, so one {settings.privacy_unit}'s rows reach the others' "
            "gradients, and cannot be clipped alone. Use GroupNorm or LayerNorm."
        )
    if private and features.get("columns") and features["scaling"] is None:
        notify(
            "Warning: under privacy no statistic of the columns is taken, so numbers are only put on a log "
            "scale. --scaling FILE learns far better."
        )
    if settings.clip.startswith(("percentile", "adaptive", "fixed")) and not private:
        notify("Clipping without --epsilon steadies training. It gives no privacy.")
    return FederatedSetup(settings, features, None)


def private_clip(settings: FederatedSettings) -> str:
    return "adaptive:0.5" if settings.privacy_unit == "client" else "fixed:1.0"


def plan_privacy(settings: FederatedSettings, units: float, notify: Notify) -> PrivacyPlan:
    """`units` is a site's mean count of rows or groups. All sites sample at one rate, so they share one plan."""
    assert settings.epsilon and settings.delta and settings.privacy_unit  # noqa: PT018
    if settings.privacy_unit == "client":
        rate, steps, expected = settings.per_round / settings.clients, 1, float(settings.per_round)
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
    return accounting.plan(
        settings.privacy_unit, (settings.epsilon, settings.delta), settings.rounds, steps, rate, adaptive
    )


def plan_text(plan: PrivacyPlan) -> str:
    steps = f"{plan.steps_per_round:,} noised step{'s' * (plan.steps_per_round > 1)}"
    sample = f"Poisson samples of {plan.sampling_rate:.3g}" if plan.sampling_rate < 1 else f"every {plan.unit}"
    parts = f" ({plan.update_multiplier:.4g} on updates, and a deviation of {plan.count_noise:.3g} on the count)"
    return (
        f"Privacy: epsilon {plan.epsilon_budget:g}, delta {plan.delta:g}, for each {plan.unit}, over {plan.rounds:,} "
        f"rounds of {steps} on {sample}: noise multiplier {plan.noise_multiplier:.4g}{parts * bool(plan.count_noise)}"
    )
