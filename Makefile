PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
EXPORTER := out/exporter
TRANSFORMERS := out/transformers
DEVICE ?= cpu
BACKEND := $(filter cuda opencl,$(subst :, ,$(DEVICE)))

AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
INSTALL := $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -y -qq --no-install-recommends

.PHONY: run chat check test test-platforms examples models fuzz lint bench exports espeak \
  system-packages emulators fine-tune bench-pytorch check-gpu
.PRECIOUS: $(VENV)/with-%

run: $(VENV)/with-examples
	$(BIN)/python examples/pool_photo.py
	$(BIN)/python examples/train_digits.py

chat: $(VENV)/with-examples
	$(BIN)/python examples/generate_text.py $(ARGS)

check: $(VENV)/with-dev
	STRIDA_TEST_EFFORT=0.3 $(BIN)/pytest -q -n auto -m "not slow and not long" $(ARGS)

test: $(VENV)/with-dev $(addprefix $(VENV)/with-,$(BACKEND))
	$(BIN)/pytest -q -n auto $(ARGS)

test-platforms: emulators | $(BIN)/python
	$(BIN)/python -m tests.support.platforms $(ARGS)

examples: $(VENV)/with-dev
	$(BIN)/pytest -q -m "" tests/examples $(ARGS)

models: $(VENV)/with-models exports espeak
	$(BIN)/pytest -q -m "" tests/onnx/test_real_models.py tests/onnx/test_editing.py \
	  tests/test_optim.py $(ARGS)

fuzz: $(VENV)/with-dev
	STRIDA_TEST_EFFORT=10 $(BIN)/pytest -q -n auto $$(grep -rl --include="test_*.py" "import draws" tests)
	$(BIN)/python -m tests.support.fuzzing programs $(ARGS)
	$(BIN)/python -m tests.support.fuzzing onnx $(ARGS)

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Only some suites read the exports, so a run of the others does not wait for them.
SUITES := $(filter-out -%,$(firstword $(ARGS)))
RUNS_ANY = $(if $(BACKEND),,$(if $(SUITES),$(filter $1,$(ARGS)),all))

bench: $(VENV)/with-bench $(addprefix $(VENV)/with-,$(BACKEND)) \
  $(if $(call RUNS_ANY,decoding networks quantised sessions),exports) $(if $(call RUNS_ANY,decoding),espeak)
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ARGS)

check-gpu: $(VENV)/with-dev $(addprefix $(VENV)/with-,$(BACKEND))
	$(BIN)/python -m benchmarks.gpu $(DEVICE) $(ARGS)

bench-pytorch: $(TRANSFORMERS)/ready
	$(TRANSFORMERS)/bin/python -m benchmarks.pytorch $(ARGS)

fine-tune: $(TRANSFORMERS)/ready
	$(TRANSFORMERS)/bin/python examples/fine_tune_pytorch.py

# transformers needs an older tokenizers than the other examples use.
$(TRANSFORMERS)/ready: pyproject.toml
	$(PYTHON) -m venv --upgrade-deps $(TRANSFORMERS)
	$(TRANSFORMERS)/bin/pip install --quiet --no-compile --editable . scikit-learn torch==2.13.0 \
	  "transformers==5.*"
	@touch $@

exports: $(addprefix out/models/,smollm2 whisper-tiny vit-small mobilenet-v3 efficientnet-b0 \
  convnext-t swin-t yolo)

out/models/%:
	$(MAKE) $(EXPORTER)/ready
	$(EXPORTER)/bin/python -m benchmarks.export_models $@

# The exporter needs an older huggingface_hub than the benchmarks use.
$(EXPORTER)/ready:
	$(PYTHON) -m venv --upgrade-deps $(EXPORTER)
	$(EXPORTER)/bin/pip install --quiet --no-compile accelerate onnxruntime optimum-onnx==0.1.0 \
	  torch==2.13.0 "transformers==4.57.*"
	@touch $@

# Without these, `make test` skips NEON, OpenCL and linking with C.
# The NEON tests assemble, link and emulate AArch64 programs. PoCL is the system's,
# because pip's cannot compile on processors newer than itself.
system-packages:
	command -v qemu-aarch64 && command -v aarch64-linux-gnu-gcc && command -v c++ && \
	  command -v valgrind && test -e /usr/aarch64-linux-gnu/include/stdio.h && \
	  test -e /etc/OpenCL/vendors/pocl.icd || \
	  { $(INSTALL) qemu-user g++ gcc-aarch64-linux-gnu libc6-dev-arm64-cross valgrind \
	  pocl-opencl-icd; }

emulators:
	command -v wine && command -v ld && command -v qemu-aarch64 && \
	  test -e /usr/aarch64-linux-gnu/lib/libc.so.6 || \
	  { $(INSTALL) wine wine64 binutils qemu-user libc6-arm64-cross; }

# It speaks the sentences that Whisper transcribes.
espeak:
	command -v espeak-ng || { $(INSTALL) espeak-ng; }

# The pip that comes with Python 3.11 takes nearly twice as long as a current one.
$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps $(VENV)

# Byte-compiling every installed file takes minutes, so Python keeps just what it imports.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	$(BIN)/python -m compileall -q src
	@touch $@
