PYTHON ?= python3
OLDEST_PYTHON ?= python3.13
STACK_DIR ?= $(HOME)/.cache/roundtrace-stack
VIEWERS_DIR ?= $(HOME)/.cache/roundtrace-viewers

BIN := .venv/bin
PYTEST := -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test lint test-frameworks test-clients test-live test-viewers test-oldest test-wheel stack-test dashboards bench endurance

demo: .venv/demo.done
	$(BIN)/roundtrace demo

test: .venv/test.done
	$(BIN)/python $(PYTEST)

lint: .venv/test.done .venv/lint.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

test-frameworks: .venv-frameworks/frameworks.done
	.venv-frameworks/bin/python $(PYTEST) tests/frameworks

test-clients: .venv-clients/clients.done .venv-crewai/crewai.done
	.venv-clients/bin/python $(PYTEST) tests/clients/test_clients.py
	.venv-crewai/bin/python -m pytest -q tests/clients/test_crewai.py

# The official GenAI packages need a newer OpenTelemetry.
test-oldest: .venv-oldest/oldest.done
	.venv-oldest/bin/python $(PYTEST) --ignore tests/test_official.py

# A real model behind llama.cpp. Set LIVE_MODEL_URL to use one that is already running.
test-live: .venv/test.done
	$(BIN)/python -m pytest -q -rP tests/live

# Phoenix listens for gRPC on every interface, so the tests get a network of their own.
test-viewers: .venv/test.done $(VIEWERS_DIR)/phoenix/bin/pip $(VIEWERS_DIR)/mlflow/bin/pip
	$(VIEWERS_DIR)/phoenix/bin/pip install --quiet arize-phoenix
	$(VIEWERS_DIR)/mlflow/bin/pip install --quiet mlflow
	VIEWERS_DIR="$(VIEWERS_DIR)" unshare --net --map-root-user \
		sh -c 'ip link set lo up && $(BIN)/python -m pytest -q tests/viewers'

# The demo, from a built wheel, outside the checkout.
test-wheel:
	set -e; dir=$$(mktemp -d); trap 'rm -rf "$$dir"' EXIT; \
	$(PYTHON) -m venv "$$dir"; "$$dir/bin/pip" wheel --quiet --no-deps --wheel-dir "$$dir" .; \
	cd "$$dir"; bin/pip install --quiet "$$(ls roundtrace-*.whl)[demo]"; bin/roundtrace demo

stack-test: .venv/test.done
	bash tests/stack/install.sh "$(STACK_DIR)"
	STACK_DIR="$(STACK_DIR)" $(BIN)/python $(PYTEST) --dist loadfile tests/stack

dashboards: .venv/test.done
	$(BIN)/python dashboards/build.py

bench: .venv/test.done
	$(BIN)/python benchmarks/run.py

endurance: .venv/test.done
	$(BIN)/python benchmarks/endurance.py

.venv-oldest/bin/pip .venv-crewai/bin/pip: override PYTHON = $(OLDEST_PYTHON)

.PRECIOUS: %/bin/pip
%/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Set PYTHON to Python 3.13 or later." if sys.version_info < (3, 13) else 0)'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet 'pip>=25.1'

.venv/demo.done: pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --quiet --editable '.[demo]'
	@touch $@

# FOLDER/GROUP.done: the project and one dependency group, in that virtual environment.
.SECONDEXPANSION:
%.done: pyproject.toml | $$(@D)/bin/pip
	$(@D)/bin/pip install --quiet --editable . --group $(*F)
	@touch $@
