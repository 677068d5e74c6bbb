# Each target makes .venv and installs this checkout into it. For a GPU: make demo EXTRAS=cuda
PYTHON ?= python3
EXTRAS ?=
BIN := .venv/bin
comma := ,
WITH := $(if $(EXTRAS),$(comma)$(EXTRAS))

.PHONY: demo lab test lint

# Status 1 is the finding: the bundled kernel is imprecise.
demo: .venv/installed-onnx$(WITH)
	$(BIN)/numtoolkit investigate data/log_softmax_grad_miopen.safetensors --report report.html || test $$? -eq 1

lab: .venv/installed-onnx$(WITH)
	$(BIN)/jupyter lab notebooks

test: .venv/installed-test$(WITH)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-test$(WITH)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
