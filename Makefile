PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN = $(abspath $(VENV))/bin
TEST_PROCESSES ?= 3

export DO_NOT_TRACK = 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test check soak bench constraints

# $(call install,FOLDER,EXTRA,OPTIONS): a virtual environment with hpcfarm in it.
define install
	$(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(1)/bin/uv pip install --quiet --python $(1)/bin/python --compile-bytecode --editable '.[$(2)]' $(3)
	touch $(1)/installed
endef

$(VENV)/installed: pyproject.toml constraints.txt
	$(call install,$(VENV),all,--group test --group check --constraint constraints.txt)

$(PEERS)/installed: pyproject.toml
	$(call install,$(PEERS),all,--group test --group peers)

demo: $(VENV)/installed
	HPCFARM_SCHEDULER=$${HPCFARM_SCHEDULER:-local} $(BIN)/python examples/python_integral.py
	HPCFARM_SCHEDULER=$${HPCFARM_SCHEDULER:-local} $(BIN)/python examples/prefect_bootstrap.py
	HPCFARM_SCHEDULER=$${HPCFARM_SCHEDULER:-local} $(BIN)/python examples/snakemake/run.py
	@if [ -x $(BIN)/airflow ]; then HPCFARM_SCHEDULER=$${HPCFARM_SCHEDULER:-local} $(BIN)/python examples/airflow/run.py; \
	else echo "Airflow needs Python 3.14: make demo PYTHON=python3.14 VENV=.venv-3.14"; fi

test: $(VENV)/installed
	PATH="$(BIN):$$PATH" pytest --numprocesses $(TEST_PROCESSES) --dist loadfile --no-loadscope-reorder $(ARGS)

check: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

soak: $(VENV)/installed
	PATH="$(BIN):$$PATH" pytest -m soak $(ARGS)

bench: $(PEERS)/installed
	eval "$$(tests/testbed env ssh)"; PATH="$(abspath $(PEERS))/bin:$$PATH" python -m tests.benchmarks $(ARGS)

constraints: $(VENV)/installed
	$(BIN)/uv pip compile --quiet --upgrade --universal --no-header --no-annotate \
		--extra all --group test --group check pyproject.toml --output-file constraints.txt
