PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
DEVICE ?= cpu
BACKEND := $(filter cuda opencl,$(subst :, ,$(DEVICE)))

# The NEON tests assemble, link and emulate AArch64 programs.
EMULATION_TOOLS := qemu-aarch64 aarch64-linux-gnu-as aarch64-linux-gnu-ld
EMULATION_PACKAGES := qemu-user binutils-aarch64-linux-gnu
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: run test models fuzz lint bench emulator
.PRECIOUS: $(VENV)/with-%

run: $(VENV)/with-examples
	$(BIN)/python examples/pool_photo.py
	$(BIN)/python examples/train_digits.py

test: $(VENV)/with-dev $(addprefix $(VENV)/with-,$(BACKEND)) emulator
	$(BIN)/pytest -q -n auto $(ARGS)

models: $(VENV)/with-models
	$(BIN)/pytest -q -m "" tests/onnx/test_real_models.py tests/onnx/test_editing.py $(ARGS)

fuzz: $(VENV)/with-dev
	$(BIN)/python -m tests.support.fuzzing programs $(ARGS)
	$(BIN)/python -m tests.support.fuzzing onnx $(ARGS)

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/with-bench $(addprefix $(VENV)/with-,$(BACKEND))
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ARGS)

emulator:
	@for tool in $(EMULATION_TOOLS); do \
	  command -v $$tool >/dev/null || { \
	    echo "The tests need $$tool; installing $(EMULATION_PACKAGES)."; \
	    $(AS_ROOT) apt-get update -qq && \
	    $(AS_ROOT) apt-get install -y -qq --no-install-recommends $(EMULATION_PACKAGES); \
	  } || exit 1; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	$(BIN)/python -m compileall -q src
	@touch $@
