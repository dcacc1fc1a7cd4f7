PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard csrc/*.cpp csrc/*.h csrc/tensorflow/*)
FORMATTED := $(NATIVE) $(wildcard csrc/*.cu tests/gpu/double/*.cpp tests/sanitize/*.cpp tests/sanitize/*.h)
WHEELS ?= build/wheels
TENSORFLOWS ?= 2.16 2.21
WAITING := $(addprefix tests/,cluster diagnostics elastic launcher watchdog) \
  $(patsubst %,tests/test_%.py,kernels lifetime mpi_assumptions negotiation process_sets)
INSTALL_CACHE ?= build/install

.PHONY: demo test test-install test-gpu test-slurm test-tensorflow-versions stress stress-elastic sanitize reference lint format dist bench bench-cluster bench-sweep bench-gpu

$(VENV)/installed: pyproject.toml setup.py $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/ringrun -np 2 $(BIN)/python examples/digits.py

# Tests that mostly wait for deadlines run side by side. The others' ranks need the cores to themselves.
test: $(VENV)/installed
	$(BIN)/python -m compileall -q ringreduce
	$(BIN)/python -m pytest -n 4 --dist worksteal $(WAITING) $(ARGS)
	$(BIN)/python -m pytest $(addprefix --ignore=,$(WAITING)) $(ARGS)

# ARGS chooses cells. docs/installing.md lists them.
test-install:
	$(PYTHON) -m tests.install --cache $(INSTALL_CACHE) $(ARGS)

# Needs no network: it builds into $(PYTHON), which has PyTorch for CUDA. docs/gpus.md lists the rest.
test-gpu:
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps $(WHEELS)/*.whl)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --editable .
	$(PYTHON) -m pytest -m gpu -v --durations=0 tests/gpu $(ARGS)

test-slurm: $(VENV)/installed
	$(BIN)/python -m pytest -m slurm

# One wheel, installed beside each older TensorFlow.
test-tensorflow-versions: $(VENV)/installed
	rm -rf build/one-wheel
	$(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/one-wheel .
	set -e; for version in $(TENSORFLOWS); do \
	  place=$(CURDIR)/build/tensorflow-$$version; \
	  test -x $$place/bin/python || $(BIN)/python -m venv $$place; \
	  $$place/bin/pip install --quiet "tensorflow-cpu==$$version.*" pytest scikit-learn build/one-wheel/*.whl; \
	  $$place/bin/pip install --quiet --force-reinstall --no-deps build/one-wheel/*.whl; \
	  rm -rf $$place/checks; mkdir $$place/checks; cp -r examples pyproject.toml tests $$place/checks; \
	  (cd $$place/checks; ../bin/python -m pytest tests/tensorflow tests/keras -k 'not jax and not torch' $(ARGS)); \
	done

stress: $(VENV)/installed
	$(BIN)/python -m tests.stress $(ARGS)

stress-elastic: $(VENV)/installed
	$(BIN)/python -m tests.elastic.stress $(ARGS)

sanitize: $(VENV)/installed
	$(BIN)/python -m tests.sanitize $(ARGS)

reference: $(VENV)/installed
	$(BIN)/python -m docs.reference

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(VENV)/installed
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(FORMATTED)

# The sdist, and from it a manylinux wheel for each Python. It needs Docker or Podman.
dist:
	$(PYTHON) -m venv build/dist-tools
	build/dist-tools/bin/pip install --quiet build 'cibuildwheel>=3'
	rm -rf dist
	build/dist-tools/bin/python -m build --sdist
	build/dist-tools/bin/cibuildwheel --output-dir dist $(ARGS) dist/*.tar.gz

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)
	$(BIN)/python -m benchmarks.elastic
	$(BIN)/python -m benchmarks.overheads

bench-cluster: $(VENV)/installed
	$(BIN)/python -m benchmarks --cluster $(ARGS)

bench-sweep: $(VENV)/installed
	$(BIN)/python -m benchmarks.sweep $(ARGS)

# After test-gpu, which builds.
bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)
