# Each target makes .venv and installs this checkout into it. For a GPU: make demo EXTRAS=cuda
PYTHON ?= python3
EXTRAS ?=
BIN := .venv/bin
NEWEST := .venv-newest
# The tests' workers already fill the cores.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
comma := ,
WITH := $(if $(EXTRAS),$(comma)$(EXTRAS))

.PHONY: demo lab test test-newest lint

# The command exits with 1 because the bundled kernel is imprecise, so go by the report.
demo: .venv/installed-onnx$(WITH)
	@rm -f report.html
	$(BIN)/numtoolkit investigate data/log_softmax_grad_miopen.safetensors --report report.html || test -s report.html

# GPU containers usually run as root.
lab: .venv/installed-onnx$(comma)torch$(WITH)
	$(BIN)/jupyter lab --allow-root notebooks

test: .venv/installed-test$(WITH)
	$(ONE_THREAD) $(BIN)/python $(PYTEST)

# The core, without PyTorch, on the newest Python. JAX comes from pip, as conda-forge's lags behind.
test-newest:
	rm -rf $(NEWEST)
	micromamba create --quiet --yes --prefix ./$(NEWEST) --override-channels -c conda-forge python pip
	$(NEWEST)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--editable . gfloat hypothesis mpmath pytest pytest-xdist safetensors
	$(ONE_THREAD) $(NEWEST)/bin/python $(PYTEST) $(addprefix tests/,case engine files floats measure ops)

lint: .venv/installed-test$(WITH)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
