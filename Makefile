PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
WHEELS ?= .wheels

.PHONY: demo test test-all test-cluster lint test-oldest test-vocabularies test-servers test-gpu gpu-wheels benchmark

demo: $(VENV)/installed
	$(BIN)/arrowfeed sft --config recipes/sft/lora.yaml

# What CI runs, with the launches and the tests on two ranks. It must stay within 30 minutes on two cores.
test: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# Also the cases of the large matrices of which `make test` takes a sample.
test-all:
	$(MAKE) test ARGS="--slow $(ARGS)"

test-cluster: $(VENV)/installed-dev
	$(BIN)/pytest --cluster tests/cluster $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# Not in CI: the first run downloads text and trains three large tokenizers.
test-vocabularies: $(VENV)/installed-dev
	$(BIN)/pytest tests/tokens/large_vocabularies.py $(ARGS)

# Not in CI: the first run builds three more environments.
test-servers: $(VENV)/installed-dev .venv-vllm/server .venv-sglang/server .venv-speculators/server
	$(BIN)/pytest tests/servers/exports.py tests/servers/prepared.py $(ARGS)

# With a folder of wheels, it uses the machine's own Python and torch, and no network. docs/testing.md has the steps.
ifeq ($(wildcard $(WHEELS)/*.whl),)
test-gpu: $(VENV)/installed
	$(BIN)/pip install -q -c $(CONSTRAINTS) -e '.[vision]'
	$(BIN)/python -m tests.gpu $(ARGS)
else
test-gpu:
	rm -rf build/gpu-packages
	$(PYTHON) -m pip install -q --no-index --no-deps --no-compile --target build/gpu-packages $(WHEELS)/*.whl
	PYTHONPATH=$(CURDIR)/plugin:$(CURDIR)/build/gpu-packages $(PYTHON) -m tests.gpu $(ARGS)
endif

# HAS lists the packages that the other machine has, or names a file of them.
gpu-wheels: $(VENV)/installed
	$(BIN)/python -m tests.gpu.wheels $(WHEELS) --has $(HAS) $(ARGS)

benchmark: $(VENV)/installed-dev
	$(BIN)/pip install -q -c $(CONSTRAINTS) -e '.[bench]'
	$(BIN)/python -m compileall -q plugin
	$(BIN)/python -m benchmarks.$(or $(NAME),sft) $(ARGS)

$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c $(CONSTRAINTS) -e '.[peft]'
	touch $@

# SpecForge is the tests' reference for draft models. Its own pins would replace torch, and the tests need none of them.
$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install -q -c $(CONSTRAINTS) -e '.[dev]'
	$(BIN)/pip install -q --no-deps specforge==0.2.0
	touch $@

# A server's own requirements are gigabytes of GPU libraries, so it is installed without them.
.venv-%/server: tests/servers/requirements/%.txt tests/servers/requirements/releases.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install -q --no-compile -r $<
	$(@D)/bin/pip install -q --no-compile --no-deps -c tests/servers/requirements/releases.txt $*
	touch $@
