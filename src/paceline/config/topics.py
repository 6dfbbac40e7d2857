"""The headings under which `--help` and the manual list the settings."""

from collections.abc import Mapping

from paceline.config.options import Scope, SettingInfo

_TOPICS = {
    "Run": "job source arg from seed checkpoint_every keep_checkpoints keep_epochs tensorboard",
    "Data": """data valid holdout test fraction format bad_rows negative_rate held_out_negative_rate header columns
        separator decimal encoding missing list_separator check_data reading_version""",
    "Columns": """label positive classes query item weight group ignore numbers categories lists weighted times
        sequence add bucket_values rename lacks scaling category_inputs""",
    "Graph": """symmetric typed edge_weight node_column split_column source_column target_column type_column
        unlabelled link_types link_split normalize""",
    "Model": """task model hidden embedding_dim vector_dim temperature cross_layers experts cross pretrained fanouts
        aggregator heads""",
    "Training": """epochs steps batch micro_batch optimizer lr alpha beta l1 l2 momentum embedding_lr embedding_l2
        dropout weight_decay average shuffle precision""",
    "Validation": "best_by patience validate_every at validation compare fine_tune",
    "Rounds": """clients split per_round sampling rounds local_epochs strategy proximal server_lr server_momentum
        control_weight average_weights buffers quorum deadline compare_code""",
    "Privacy": "secure_aggregation threshold epsilon delta privacy_unit clip first_bound count_noise",
    "Streams and limits on ids": "stream publish publish_every min_count max_ids max_age",
    "Cluster": "workers servers threads device sync exact grain exact_bits partition memory cache half_features",
    "Several machines": "on listen advertise coordinator keys trusted_network compress compress_pulls",
    "Failures": "standby replicas max_restarts timeout start_timeout stop_timeout heartbeat_timeout",
}
LISTED = {name: topic for topic, names in _TOPICS.items() for name in names.split()}
# So a new setting, or one of another package's job, needs no entry above.
_BY_SCOPE = {Scope.MODEL: "Model", Scope.RUN: "Training", Scope.FREE: "Training", Scope.LAUNCH: "Cluster"}


def by_topic(settings: Mapping[str, SettingInfo]) -> dict[str, list[str]]:
    """Return the settings' names under each heading that has any, with the most used first."""
    found: dict[str, list[str]] = {topic: [] for topic in _TOPICS}
    for name in dict.fromkeys([*(each for each in LISTED if each in settings), *settings]):
        found[LISTED.get(name) or _BY_SCOPE[settings[name].scope]].append(name)
    return {topic: names for topic, names in found.items() if names}
