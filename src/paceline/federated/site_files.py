"""Reading a site's own files for a study, as far as its policy allows."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config.sources import Given
from paceline.data.dialect import column_key
from paceline.data.headers import listed
from paceline.errors import InputError
from paceline.federated import column_checks
from paceline.federated.column_statistics import LocalStatistics
from paceline.federated.encoding import check_has_columns
from paceline.federated.examples import ClientData, Examples
from paceline.federated.policy import Policy
from paceline.federated.rows import ClientRows, concat_rows, read_files
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup
from paceline.federated.simulation import indexed_data
from paceline.federated.table_columns import is_named, renamings
from paceline.trainer.job_type import Notify


class SiteFiles:
    """`options` holds the site's command-line options."""

    def __init__(self, options: Given, policy: Policy, spool: Path, notify: Notify) -> None:
        self._options, self._policy, self._spool, self._notify = options, policy, spool, notify

    def training_rows(self, settings: FederatedSettings) -> ClientData:
        if not settings.data:
            if "model" not in self._options:
                raise InputError("No data was given. Name it: paceline federate site ADDRESS DATA.")
            if settings.group:
                raise InputError("The coordinator has a --group, and the job's own data has no columns. Give DATA.")
            from paceline.models.pytorch.user_code import load_job

            rows: ClientData = Examples(None, None, indices=np.arange(len(indexed_data(load_job(settings.model)))))
        else:
            rows = concat_rows(read_files(settings.data, settings, self._spool, allowed=self._policy.columns))
        if self._policy.label and not (isinstance(rows, ClientRows) and rows.columns):
            raise InputError(f"{self._policy.path} names columns, and this data has none. Take those rules out.")
        if isinstance(rows, ClientRows):
            self._check_own_names(rows, settings)
            if rows.skipped:
                self._notify(f"Bad rows skipped: {rows.skipped:,}.")
        return rows

    def with_lacking_columns(
        self, settings: FederatedSettings, rows: ClientRows, features: dict[str, Any]
    ) -> FederatedSettings:
        """Let this site's later files lack what its training rows do. A column that the policy forbids stays unread."""
        lacking, allowed = [name for name in features["columns"] if name not in rows.columns], self._policy.columns
        if lacking:
            self._warn(f"the study has {listed(lacking)}, which this site does not give. Its rows are blank there.")
        forbidden = [name for name in lacking if allowed is not None and name not in allowed]
        return replace(settings, lacks=(*settings.lacks, *lacking), ignore=(*settings.ignore, *forbidden))

    def held_out(self, setup: FederatedSetup) -> dict[str, ClientRows]:
        found: dict[str, ClientRows] = {}
        for split in (each for each in ("valid", "test") if each in self._options):
            if "columns" not in setup.features:
                raise InputError(f"--{split} needs DATA, and this run uses the job's own data. Leave it out.")
            files = read_files(
                self._options[split], setup.settings, self._spool, True, setup.features, self._policy.columns
            )
            check_has_columns(rows := concat_rows(files), setup.features)
            if not len(rows):
                raise InputError(f"{rows.source} has no rows. Leave --{split} out.")
            found[split] = rows
        return found

    def shared_splits(self) -> list[str]:
        return [split for split in ("valid", "test") if split in self._options and self._policy.share_figures]

    def shared(self, held_out: dict[str, ClientRows], setup: FederatedSetup, index: int) -> dict[str, ClientRows]:
        shared, is_by_group = (
            {split: held_out[split] for split in self.shared_splits()},
            setup.settings.privacy_unit == "group",
        )
        for split, rows in shared.items():
            if is_by_group and rows.groups is None:
                raise InputError(f"{rows.source} needs the column {setup.settings.group!r} to share metrics. Add it.")
            units = rows.describe(setup.settings)["units"]
            self._policy.check_rows(units, "group" if is_by_group else "row", f"in --{split} to share metrics of")
            if setup.plan is None and index not in setup.features.get("sharing", {}).get(split, ()):
                self._warn(f"the study began without the metrics of this site's --{split}, and will not ask for them.")
        return shared

    def warn_of_columns(self, rows: ClientRows, held_out: dict[str, ClientRows], setup: FederatedSetup) -> None:
        features, settings = setup.features, setup.settings
        found = [*column_checks.collisions(rows, features, settings)]
        if setup.plan is not None and rows.columns:
            found += column_checks.far_from_scaling(LocalStatistics(rows, features, settings), features)
        for text in chain(found, *(column_checks.changes(each, features, settings) for each in held_out.values())):
            self._warn(text)

    def _check_own_names(self, rows: ClientRows, settings: FederatedSettings) -> None:
        """A slip in --ignore would let a column into the study."""
        renamed = renamings(settings)
        names = {*rows.header, *renamed.values()}
        for option, typed in (("rename", renamed), ("ignore", self._options.get("ignore", ()))):
            found = {*names, *(name for name in typed if any(is_named(each, [name]) for each in names))}
            known = names if option == "rename" else {*map(column_key, found)}
            for name in [name for name in typed if column_key(name) not in known and not name.isdecimal()][:1]:
                raise InputError(
                    f"{rows.source} has no column {name!r} for --{option}. Its columns are {listed(rows.header, 40)}."
                )

    def _warn(self, text: str) -> None:
        self._notify(f"Warning: {text}")
