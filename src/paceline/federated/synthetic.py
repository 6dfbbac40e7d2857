"""Synthetic patients at sites of unequal size, age and disease rate, with a few visits each and some blanks."""

from pathlib import Path

import numpy as np

_COLUMNS = {"age": (55, 12), "pressure": (130, 18), "cholesterol": (210, 40), "glucose": (100, 20), "pulse": (72, 11)}
_EFFECTS = np.array([1.0, 0.8, 0.7, 1.1, -0.4])


def write_sites(out: Path, rows: int, seed: int, sites: int) -> list[Path]:
    random, paths = np.random.default_rng([seed, 2]), [out / f"site-{number:03d}.csv" for number in range(sites)]
    ends = np.rint(rows * np.cumsum(np.arange(1, sites + 1)) / (sites * (sites + 1) / 2)).astype(int)
    for number, (path, count) in enumerate(zip(paths, np.diff(ends, prepend=0), strict=True)):
        patients = np.arange(count) // 2
        shift = np.linspace(-0.6, 0.6, sites)[number] if sites > 1 else 0
        scores = (
            random.standard_normal((count, len(_COLUMNS)))[patients]
            + shift
            + 0.3 * random.standard_normal((count, len(_COLUMNS)))
        )
        ill = random.logistic(size=count) < scores @ _EFFECTS - 0.5
        means, deviations = np.array(list(_COLUMNS.values())).T
        cells = np.where(random.random(scores.shape) < 0.03, "", np.char.mod("%.1f", scores * deviations + means))
        lines = (
            f"p{seed}-{number}-{patient},{','.join(row)},{int(label)}\n"
            for patient, row, label in zip(patients, cells, ill, strict=True)
        )
        path.write_text(f"patient,{','.join(_COLUMNS)},label\n" + "".join(lines))
    return paths
