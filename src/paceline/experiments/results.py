"""Building `results.json` from the records of the runs."""

from collections.abc import Sequence
from typing import Any

from paceline.experiments import figures, stats
from paceline.experiments.design import Design, Variant
from paceline.experiments.journal import FORMAT, Record

_NOT_TESTED = ("epsilon", "same_model")  # These are facts of a run, and no estimates.
_PUBLIC = ("variant", "seed", "status", "error", "bad_input", "run", "scored_on", "figures", "undefined")


def gathered(design: Design, records: Sequence[Record], quick: bool) -> dict[str, Any]:
    finished = [each for each in records if each["status"] == "finished"]
    _compare_bits(finished, design.baseline)
    measured = {name for each in finished for name in (*each["figures"], *each.get("undefined", ()))}
    usual = [name for name in ("seconds", *figures.QUALITIES) if name in measured]
    metrics = list(dict.fromkeys([*(design.metrics or usual), *(metric for _, metric in design.plots)]))
    runs = {each.name: [run for run in finished if run["variant"] == each.name] for each in design.variants}
    samples = {metric: {name: _sample(own, metric) for name, own in runs.items()} for metric in metrics}
    variants = [_variant(design, each, samples) for each in design.variants]
    ablation, scaling = design.ablation, design.scaling
    return {
        "format": FORMAT,
        "title": design.base.title,
        "description": design.base.description,
        "quick": quick,
        "synthetic": bool(design.base.synthetic),
        "emulated": any(each["emulated"] for each in variants),
        "side_by_side": any(each["side_by_side"] for each in records),
        "machine": records[-1]["machine"],
        "base": design.base.settings,
        "baseline": design.baseline,
        "seeds": design.seeds,
        "metrics": metrics,
        "plots": [{"x": x, "y": y} for x, y in design.plots],
        "comparisons": _correct(variants),
        "failed": len(records) - len(finished),
        "variants": variants,
        "ablation": ablation and {metric: ablation.gains(metric, samples[metric]) for metric in metrics},
        "scaling": scaling
        and scaling.results({name: [run["step"] for run in own if run["step"]] for name, own in runs.items()}),
        "runs": [{name: each.get(name) for name in _PUBLIC} for each in records],
    }


def _sample(runs: Sequence[Record], metric: str) -> list[float]:
    """Return a metric's value for each seed, or nothing if any is undefined, since the rest would be biased."""
    if any(metric in run.get("undefined", ()) for run in runs):
        return []
    return [run["figures"][metric] for run in runs if metric in run["figures"]]


def _compare_bits(finished: Sequence[Record], baseline: str) -> None:
    expected = {each["seed"]: each["digest"] for each in finished if each["variant"] == baseline}
    for each in finished:
        if each["digest"] and expected.get(each["seed"]):
            each["figures"]["same_model"] = float(each["digest"] == expected[each["seed"]])


def _variant(design: Design, variant: Variant, samples: dict[str, dict[str, list[float]]]) -> dict[str, Any]:
    found = {}
    for metric, by_variant in samples.items():
        own, tested = by_variant[variant.name], variant.name != design.baseline and metric not in _NOT_TESTED
        test = stats.welch(own, by_variant[design.baseline]) | {"p_corrected": None, "significant": None}
        found[metric] = stats.described(own) | {"values": own, "against_baseline": test if tested else None}
        if metric in _NOT_TESTED:
            found[metric]["interval"] = None
    emulated = bool((design.base.settings | variant.changes).get("slowdown"))
    return {
        "name": variant.name,
        "settings": variant.changes,
        "kill": variant.kill,
        "emulated": emulated,
        "metrics": found,
    }


def _correct(variants: Sequence[dict[str, Any]]) -> int:
    """Apply Holm's correction to the tests of all metrics as one family. Return how many tests there are."""
    every = (figure["against_baseline"] for each in variants for figure in each["metrics"].values())
    tests = [test for test in every if test and test["p"] is not None]
    for test, corrected in zip(tests, stats.holm([test["p"] for test in tests]), strict=True):
        test |= {"p_corrected": corrected, "significant": corrected < stats.LEVEL}
    return len(tests)
