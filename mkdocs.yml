site_name: paceline
site_description: Distributed training that gives the same model as one machine, sooner.
site_dir: build/site
use_directory_urls: false # So the pages can also be opened as files.
strict: true

theme:
  name: readthedocs
  highlightjs: false # It would be loaded from another host. Pygments colours the code instead.
  navigation_depth: 2
extra_css: [site.css]
plugins: [search]
hooks: [docs/hooks.py]
markdown_extensions:
  - toc: { permalink: "#" }
  - codehilite: { guess_lang: false, noclasses: true }

exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /repository/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - Clicks and recommenders: tutorials/clicks.md
      - PyTorch: tutorials/pytorch.md
      - Graphs: tutorials/graphs.md
      - Federated learning: tutorials/federated.md
  - Data:
      - tables.md
      - buckets.md
      - streams.md
      - fetch.md
  - Clicks and recommenders:
      - ctr.md
      - linear.md
      - recommenders.md
      - retrieval.md
      - evaluation.md
      - daily.md
      - moving.md
  - PyTorch:
      - models.md
      - loops.md
      - losses.md
      - datasets.md
      - monitoring.md
  - Graphs:
      - graph.md
      - graph-data.md
      - graph-models.md
      - graph-partitions.md
  - Federated learning:
      - federated.md
      - sites.md
      - privacy.md
      - what-leaves-a-site.md
  - Scoring and serving:
      - scoring.md
      - serving.md
      - onnx.md
  - Clusters:
      - clusters.md
      - promises.md
      - machines.md
      - failures.md
      - balancing.md
      - gpus.md
  - Runs and experiments:
      - runs.md
      - reports.md
      - experiments.md
  - Extending paceline:
      - library.md
      - new-jobs.md
  - Reference:
      - reference/commands.md
      - settings.md
      - reference/python.md
      - formats.md
  - Benchmarks:
      - benchmarks.md
      - results.md
  - Design:
      - architecture.md
      - internals.md
      - Contributing: repository/CONTRIBUTING.md
