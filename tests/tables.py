"""Reading tables as a run would, without the training."""

import io
import json

import numpy as np
import pyarrow.parquet

from paceline.config.sources import build, read_values
from paceline.data import reading
from paceline.models.linear.job import LinearJob
from paceline.models.rows import row_files


def as_parquet(table):
    pyarrow.parquet.write_table(table, out := io.BytesIO(), row_group_size=500)
    return out.getvalue()


class Model:
    """What a run learns of its first file, without the training."""

    def __init__(self, folder, content, **given):
        self.folder, self.notices = folder, []
        settings = build(read_values({"job": "linear", "data": self.saved(content)} | given))
        rows = row_files.open_datasets(settings, folder, self.notices.append)["train"]
        self.records = rows.records
        self.settings = reading.with_found(settings, rows.records)
        self.features = json.loads(json.dumps(LinearJob().new_features(self.settings, rows, self.notices.append)))
        self.columns = reading.columns_of(self.features)
        self.parse = reading.parser_for(self.settings, self.features, blanks=True)

    def saved(self, content):
        (self.folder / "rows").write_bytes(content.encode() if isinstance(content, str) else content)
        return str(self.folder / "rows")

    def read(self, content, need_labels=True):
        records = self.records = row_files.open_rows(self.settings, self.features, [self.saved(content)], self.folder)
        lines = records.load(np.arange(-(-records.count // 128)))
        return self.parse(records, lines, need_labels=need_labels, skip_bad=False)


def assert_same_rows(found, expected, labels=True):
    for name in ("offsets", "ids", "values", "fields", "numbers", *["labels"] * labels):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)
