PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
ALL_TYPES := -d float16 -d bfloat16 -d float32 -d float64

.PHONY: demo test lint benchmark gpu tables install install-dev ort-dnnl

# Status 1 is the mismatch that the demo is there to find.
demo: install ort-dnnl
	$(BIN)/parity compare numpy onednn -a softrelu || test $$? -eq 1

test: install-dev ort-dnnl
	$(BIN)/python -m pytest $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

benchmark: install-dev ort-dnnl
	$(BIN)/python -m pytest benchmarks --benchmark-columns=min,median,max,rounds $(ARGS)

gpu: install-dev
	$(BIN)/parity check torch-cuda $(ALL_TYPES) --save-baseline cases/baseline.txt || test $$? -eq 1

tables: install
	$(BIN)/python -m parity_cases.golden_tables

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

ort-dnnl: install
	@$(BIN)/parity setup ort-dnnl || echo "Going on without ort-dnnl."

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: set PYTHON" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) torch==2.13.0 --editable '.[dev]'
	@touch $@
