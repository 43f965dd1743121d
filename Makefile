# Each target makes its own environment, and makes it again when pyproject.toml changes.
PYTHON ?= python3

# Most installed modules are never imported, so Python compiles them on first use and pip does not.
PIP := -m pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE

# The extra for the newest CUDA that the NVIDIA driver can run; none without a driver.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cu13 || echo cu12))
comma := ,

.venv-run/ready: EXTRAS = bench$(if $(CUDA),$(comma)$(CUDA))
# With no GPU, cu13 still serves the simulator and the PTX view. PyPI's PyTorch needs CUDA 13.
.venv-lab/ready: EXTRAS = lab,$(if $(filter cu12,$(CUDA)),cu12,cu13$(comma)torch)
.venv-test/ready: EXTRAS = dev

.PHONY: run test lint suite test-arm lab

# Check and benchmark the kernels on this machine, for example with ARGS="--suite all".
run: .venv-run/ready
	@.venv-run/bin/numbasoftmax bench $(ARGS)

test: .venv-test/ready
	$(MAKE) --jobs=2 lint suite

lint: .venv-test/ready
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/lint-imports --no-cache
	.venv-test/bin/mypy

suite: .venv-test/ready
	.venv-test/bin/pytest -n logical --dist worksteal $(ARGS)

# The CPU's core tests for aarch64, emulated. ARGS replaces the choice of tests.
ARM_TESTS = tests/ops/test_softmax.py tests/ops/test_masks.py tests/cpu/test_cpu_elementary.py \
	tests/cpu/test_cpu_scans.py tests/cpu/test_cpu_selection.py \
	-k "not (gpu or simulator or torch)"
test-arm: .venv-arm/python
	.venv-arm/python -m pytest $(or $(ARGS),$(ARM_TESTS))

.venv-arm/python: pyproject.toml .ci/arm
	PYTHON=$(PYTHON) .ci/arm $(@D)

lab: .venv-lab/ready
	.venv-lab/bin/jupyter lab notebooks $(ARGS)

.venv-%/ready: pyproject.toml
	@echo 'Installing ".[$(EXTRAS)]" into $(@D). This is needed only once.'
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/python $(PIP) --editable ".[$(EXTRAS)]"
	@touch $@
