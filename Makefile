PYTHON ?= python3
BIN := .venv/bin
# With a GPU, the official vLLM. Without one, the locked CPU set.
HARDWARE ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
NEWEST_VLLM := 0.36.0
# uv does not read pip's configuration, so pass on the index that pip would use.
INDEX = $(or $(PIP_INDEX_URL),$(shell $(BIN)/pip config get global.index-url 2>/dev/null))
UV = $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python $(if $(INDEX),--default-index $(INDEX))
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-newest test-browser lint docs install lock

demo: install
	$(BIN)/torchrl-vllm train --output_dir runs/demo

PYTEST = $(BIN)/pytest -q $(if $(filter cpu,$(HARDWARE)),-n 2 --dist loadgroup)

# With SLOW=1 the slow tests join in, and share the others' engines.
test: install $(if $(SLOW),.venv/clients/installed)
	$(PYTEST) -m "not browser$(if $(SLOW),, and not slow)" $(ARGS)

test-slow: install .venv/clients/installed
	$(PYTEST) -m "slow and not browser" $(ARGS)

# A GPU install has the newest vLLM already.
test-newest: $(if $(filter cpu,$(HARDWARE)),.venv/newest,install)
	USE_HUB_KERNELS=NO PYTHONPATH=$(CURDIR)/.venv/newest $(PYTEST) -m newest $(ARGS)

test-browser: install
	$(BIN)/pytest -q -m browser test/sweep

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/sphinx-build -W --keep-going docs docs/_build

install: .venv/installed-$(HARDWARE)

$(BIN)/uv:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.13.15

# torch comes through pip, which takes a CPU wheel wherever its configuration offers one.
.venv/installed-cpu: requirements/cpu.lock pyproject.toml | $(BIN)/uv
	$(BIN)/pip install --quiet torch==2.13.0
	$(UV) --compile-bytecode --no-deps -r requirements/cpu.lock
	$(BIN)/python requirements/alias_vllm.py
	$(UV) --no-deps --no-build-isolation -e .
	touch $@

.venv/installed-gpu: requirements/dev.in pyproject.toml | $(BIN)/uv
	$(UV) --compile-bytecode -e '.[vllm,ray,datasets,trl,peft,deepspeed,sweeps]' -r requirements/dev.in
	touch $@

.venv/vllm-$(NEWEST_VLLM): | $(BIN)/uv
	$(UV) --no-deps --target $@ vllm==$(NEWEST_VLLM)

# Goes first on PYTHONPATH.
.venv/newest: requirements/newest.txt requirements/newest.py requirements/newest_ops.py | install .venv/vllm-$(NEWEST_VLLM)
	rm -rf $@ $@.draft
	$(UV) --no-deps --target $@.draft -r requirements/newest.txt
	$(BIN)/python requirements/newest.py .venv/vllm-$(NEWEST_VLLM) $@.draft
	mv $@.draft $@

# Other people's clients, which test/test_clients.py runs.
.venv/clients/installed: requirements/clients.lock | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(subst $(BIN)/python,$(@D)/bin/python,$(UV)) --compile-bytecode --no-deps -r $<
	touch $@

lock: | $(BIN)/uv
	$(BIN)/python requirements/lock.py
	$(BIN)/uv pip compile -q --system-certs --no-header --no-annotate requirements/clients.in -o requirements/clients.lock
