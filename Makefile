PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-full gpu-check lint serve

demo: .venv/installed
	$(BIN)/coteach3d demo

serve: .venv/installed
	$(BIN)/coteach3d serve

test: .venv/installed-dev
	tests/install-servers
	$(PYTEST) -m "not slow"

test-full: .venv/installed-dev
	tests/install-servers
	tests/deploy/install-tools
	command -v chromium >/dev/null || (apt-get update -qq && apt-get install -qq --yes chromium)
	PATH="$(CURDIR)/.tools/deploy/bin:$$PATH" $(PYTEST) --durations 10

# It installs nothing: it uses .venv if that exists, and otherwise the python3 on PATH.
gpu-check:
	$(if $(wildcard .venv/installed),$(BIN)/python,python3) benchmarks/gpu_check.py $(ARGS)

# mypy and import-linter cannot follow setuptools' folder mapping; .typing/ mirrors it.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c "" 2>/dev/null || { \
	  echo "$(PYTHON) was not found. Install it in one of these ways, then run make again:"; \
	  echo "  uv python install $(PYTHON_VERSION)"; \
	  echo "  pyenv install $(PYTHON_VERSION)"; \
	  echo "  https://www.python.org/downloads/"; \
	  echo "Or select another interpreter (the tests need 3.12 to 3.14): make PYTHON=python3 $(MAKECMDGOALS)"; \
	  exit 1; } >&2
	$(PYTHON) -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
