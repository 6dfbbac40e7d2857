"""The settings that say how a graph's files are read."""

from paceline.config import kinds
from paceline.config.kinds import list_of, one_of, switch
from paceline.config.options import MODEL, options_class, setting
from paceline.data.options import KIND_OPTIONS, ReadOptions

OF_TEXT = ("separator", "decimal", "encoding")
OF_NODE_COLUMNS = ("ignore", *KIND_OPTIONS, "missing", "list_separator")
OF_ROLES = ("label", "node_column", "split_column", "source_column", "target_column", "type_column")
# A saved partition holds the graph as these have read it.
OF_CONVERSION = (*OF_NODE_COLUMNS, *OF_ROLES, "typed", "edge_weight", "unlabelled")

_OF_LINKS, _OF_LABELS = ("link_types", "link_split"), ("label", "unlabelled")


# fmt: off
@options_class
class GraphOptions(ReadOptions):
    unused = frozenset(ReadOptions.declared()) - {"data", "label", *OF_TEXT, *OF_NODE_COLUMNS}

    task: str = setting(
        "node", one_of("node", "link", "multiclass", "multilabel", "regression"), MODEL,
        "What to predict: node or link. For nodes, paceline infers multiclass, multilabel or regression from the "
        "labels. You can also name one of those.", flag="TASK")
    symmetric: bool | None = setting(
        None, switch, MODEL, "Treat every edge as going both ways. --task link turns this on.", flag="",
        derived_from=("task",))
    typed: bool = setting(False, switch, MODEL, "Read the types of nodes and edges.", flag="")
    edge_weight: str | None = setting(
        None, kinds.text, MODEL, "The column that holds each edge's weight.", flag="COLUMN")
    label: str | None = setting(None, kinds.text, MODEL, "The column of the nodes' labels.", flag="COLUMN")
    node_column: str | None = setting(None, kinds.text, MODEL, "The column of the nodes' ids.", flag="COLUMN")
    split_column: str | None = setting(
        None, kinds.text, MODEL, "The column that says train, valid or test.", flag="COLUMN")
    source_column: str | None = setting(None, kinds.text, MODEL, "The column of the edges' sources.", flag="COLUMN")
    target_column: str | None = setting(None, kinds.text, MODEL, "The column of the edges' targets.", flag="COLUMN")
    type_column: str | None = setting(
        None, kinds.text, MODEL, "The column of the nodes' or the edges' types.", flag="COLUMN")
    unlabelled: str | None = setting(
        None, kinds.label_value, MODEL,
        "The label that means no label, or none. By default it is -1 among classes that count from 0.", flag="VALUE")
    link_types: tuple[str, ...] = setting(
        (), list_of(kinds.text), MODEL, "The types of edge to predict. By default all.", flag="A,B,...")
    link_split: tuple[float, ...] = setting(
        (), list_of(kinds.below_one), MODEL,
        "The shares of the links to validate and to test on. By default 0.05 each, or about 20,000 links.",
        flag="VALID,TEST", derived_from=("task", "holdout"))
# fmt: on

    @property
    def both_ways(self) -> bool:
        return self.task == "link" if self.symmetric is None else self.symmetric

    def why_inapplicable(self, name: str) -> str | None:
        if name in _OF_LINKS and self.task != "link":
            return "applies only with --task link"
        if name in _OF_LABELS and self.task == "link":
            return "does not apply to --task link, which reads no labels"
        if name in ("link_types", "type_column") and not self.typed:
            return "applies only with --typed"
        return super().why_inapplicable(name)
