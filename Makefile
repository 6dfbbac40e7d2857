PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv-lowest
CLUSTERS_AT_ONCE ?= 2

# Many tests wait for other processes, so two of them to a core keep it busy.
PYTEST := pytest -n 4 --dist worksteal

# The tests start hundreds of processes. Without cached bytecode, each would compile paceline's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo docs lint quick test pytest test-slow test-clusters test-models test-lowest gpu-check bench

install: .venv/installed-dev

demo: .venv/installed
	$(BIN)/paceline demo

# Brings the generated reference up to date, and builds the site.
docs: install
	$(BIN)/python tests/reference.py
	$(BIN)/python -m mkdocs build --strict
	@echo 'The site is in build/site. To read and search it: $(BIN)/python -m mkdocs serve'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests that start no process, apart from the heavy ones.
quick: lint
	$(BIN)/pytest -n 2 --dist worksteal --quick -m "not slow and not heavy and not clusters" -q -rfE

test: lint pytest

pytest: install
	$(BIN)/$(PYTEST) -m "not slow and not clusters"

test-slow: install
	$(BIN)/$(PYTEST) -m slow

# Real Slurm, Ray and Paddle launchers, and pods, in namespaces that end with each test. It needs root, and apt-get.
test-clusters: install .peers/paddle/ready
	tests/real_clusters/install_slurm.sh
	$(BIN)/pytest -n $(CLUSTERS_AT_ONCE) --dist worksteal -m clusters tests/real_clusters

.peers/paddle/ready:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q --no-compile paddlepaddle==3.3.1
	touch $@

# The PyTorch examples on pretrained models, which it downloads. It takes about 8 GB of memory.
test-models: install
	$(BIN)/pytest -m models -s tests/models/test_examples.py

# The oldest versions that pyproject.toml allows, in an environment of their own. It takes about 7 GB.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) tests/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install -q -c $(LOWEST)/constraints.txt -e '.[dev]'
	for job in ctr linear graph federated; do $(LOWEST)/bin/paceline demo $$job || exit; done
	$(LOWEST)/bin/$(PYTEST) -m "not slow and not clusters"

# It installs nothing, since a machine with a GPU may have no network. With no .venv, PYTHON must have the dependencies.
gpu-check:
	PYTHONPATH=$(CURDIR)/src $(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check.py

BENCHMARKS := cluster_speed cluster_cost scaling link_model model_memory large_table \
	start_up click_speed click_footprint linear_speed table_speed source_speed \
	server_speed staleness module_speed recommender_speed \
	graph_speed graph_tasks_speed graph_conversion \
	balance compression safety_cost chaos federated_speed secure_aggregation \
	serving_speed endless_ids streams

# One after another, and past any that lacks a tool. `make bench BENCHMARKS=click_speed` runs one.
bench: install
	@failed=; for name in $(BENCHMARKS); do \
		echo "== $$name"; $(BIN)/python benchmarks/$$name.py || failed="$$failed $$name"; \
	done; test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

# pip would compile every module on one core, which is most of its time. Some packages hold files for a newer Python,
# which do not compile and are never imported.
.venv/installed: pyproject.toml constraints.txt
	@echo 'Installing into .venv. The first time, this takes a few minutes.'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e .
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|testing)/' src .venv/lib || true
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch $@
