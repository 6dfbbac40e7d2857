# Set up with `pre-commit install`. The hooks call the Makefile, so they use the same tools and versions as CI.
minimum_pre_commit_version: "3.2.0"
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
        stages: [pre-commit]
      - id: quick
        name: make quick
        entry: make quick
        language: system
        always_run: true
        pass_filenames: false
        stages: [pre-push]
