PYTHON ?= python3
ARGS ?=
# Many tests wait for a daemon, the system tests most of all, so there are more workers than the two cores they need.
WORKERS ?= 3
SYSTEM_WORKERS ?= 4

VENV := .venv
PEERS := .venv-peers
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST = $(BIN)/python -m pytest --dist loadgroup --no-loadscope-reorder

# The tests start many Python processes. Without a bytecode cache, each one compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-system lint kafka postgres dashboards docs surface bench bench-alerts bench-custom bench-early bench-embeddings bench-fairness bench-selective bench-slices bench-samples bench-experiments bench-intervals bench-series bench-units soak fixture constraints

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F: '{ printf "make %-18s %s\n", $$1, $$2 }'

demo: $(VENV)/.installed ## Run the daemon on simulated traffic
	$(BIN)/model-monitor demo $(ARGS)

test: $(VENV)/.installed-dev ## Run the tests that need no outside service; ARGS go to pytest
	$(PYTEST) --numprocesses $(WORKERS) -m 'not system' $(ARGS)

test-system: $(VENV)/.installed-dev ## Fetch Kafka and the other services, and run the tests that need them
	$(BIN)/python -m tests.services fetch
	$(PYTEST) --numprocesses $(SYSTEM_WORKERS) -m system $(ARGS)

lint: $(VENV)/.installed-dev ## Check style, types and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

kafka: $(VENV)/.installed ## Run a Kafka broker on loopback until Ctrl-C
	@$(BIN)/python -m tests.services kafka

postgres: $(VENV)/.installed-dev ## Run PostgreSQL on loopback until Ctrl-C
	@$(BIN)/python -m tests.services postgres

dashboards: $(VENV)/.installed-dev ## Rewrite dashboards/json/
	$(BIN)/python -m dashboards

docs: $(VENV)/.installed ## Rewrite the manual's tables of settings and metrics, and the JSON Schema
	$(BIN)/python -m docs.reference

surface: $(VENV)/.installed-dev ## Add new public names to tests/surface/public.txt
	$(BIN)/python -m tests.surface.public

bench: $(VENV)/.installed-dev $(PEERS)/.installed ## Measure speed and size beside River and Quix Streams; ARGS name parts
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-alerts: $(VENV)/.installed ## Count false alerts, and time true ones
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.alerts $(ARGS)

bench-early: $(VENV)/.installed ## Time early warnings, count false ones, and check the nowcasts' ranges
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.early $(ARGS)

bench-embeddings: $(VENV)/.installed ## Count false alerts about an embedding, and time true ones
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.embeddings $(ARGS)

bench-experiments: $(VENV)/.installed ## Count false winners, and the cases that true ones take
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.experiments $(ARGS)

bench-fairness: $(VENV)/.installed ## Measure the fairness ratios' intervals, and the alerts of limits on them
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.fairness $(ARGS)

bench-intervals: $(VENV)/.installed ## Measure how often the intervals hold the truth
	$(BIN)/python -m benchmarks.coverage

bench-slices: $(VENV)/.installed ## Measure what the search for an incident's slices names
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.slices $(ARGS)

bench-selective: $(VENV)/.installed ## Measure intervals and alerts where labels are selective
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.selective $(ARGS)

bench-units: $(VENV)/.installed ## Measure intervals and alerts where units repeat
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.units $(ARGS)

bench-samples: $(VENV)/.installed ## Measure the intervals of slices of sampled rows
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.sampled_slices $(ARGS)

bench-custom: $(VENV)/.installed ## Count true and false pages on a metric that is weighted by money
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.custom_metrics $(ARGS)

bench-series: $(VENV)/.installed ## Count the series of two large models
	$(BIN)/python -m benchmarks.series

soak: $(VENV)/.installed-dev ## Kill the daemon 100 times under traffic, and compare it with an undisturbed one
	$(BIN)/python -m benchmarks.soak $(ARGS)

fixture: $(VENV)/.installed-dev ## Rewrite the test state of today's format
	$(BIN)/python -m tests.scenario.faults.fixture

# A new environment, so that neither the old pins nor a stray package end up in the result.
constraints: ## Pin the newest versions that pyproject.toml allows
	set -e; fresh=$$(mktemp -d); trap 'rm -rf "$$fresh"' EXIT; \
	$(PYTHON) -m venv "$$fresh"; \
	"$$fresh/bin/pip" install --quiet --disable-pip-version-check -e '.[dev]'; \
	echo '# The versions that the tests run against. Rewrite with: make constraints' > "$$fresh/pins"; \
	"$$fresh/bin/pip" freeze --exclude-editable >> "$$fresh/pins"; \
	cp "$$fresh/pins" constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo 'Python 3.11 or later is needed. Name one with: make PYTHON=python3.12 ...' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	@touch $@

$(PEERS)/.installed: benchmarks/speed/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/.installed
