# Everything runs from .venv, at the versions in requirements/.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
INSTALL := PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) install --verbose --no-build-isolation --no-deps --editable .
NATIVE := pyproject.toml CMakeLists.txt requirements/triton.txt $(shell find csrc -type f -not -name "*.pyc")
CXX_FILES = $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
QUESTION := {"model": "SmolLM2-135M-Instruct", "messages": [{"role": "user", "content": "What is the capital of France?"}]}

.PHONY: run test frameworks agents function-calling lint format build wheel bench gpu-check simulate fuzz soak systemd container clean

run: .venv/built-here var/keys
	@$(BIN)/python -m compileall -q appliance
	@( until $(BIN)/python -c "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); \
	    c.request('GET', '/health'); exit(c.getresponse().status != 200)" 2>/dev/null; \
	  do kill -0 $$$$ 2>/dev/null || exit; sleep 1; done; \
	  printf '\nReady. From another terminal:\n\ncurl %s -H "%s" -H "%s" -d %s\n\n' \
	    http://127.0.0.1:8000/v1/chat/completions "Authorization: Bearer $$(cat var/dev-secret)" \
	    "Content-Type: application/json" \''$(QUESTION)'\' ) & \
	exec $(BIN)/appliance start --config config/dev.toml

test: build
	$(BIN)/python -m pytest $(ARGS)

frameworks: build build/frameworks/installed
	APPLIANCE_PYTHON="$(CURDIR)/$(BIN)/python" build/frameworks/bin/python -m pytest -W default tests/frameworks $(ARGS)

# Real clients and SmolLM3-3B, with loopback as the only network: see docs/clients.md.
agents: build build/agents/installed build/agents/model/SHA256SUMS
	APPLIANCE_CLIENTS="$(CURDIR)/build/agents" unshare --user --map-root-user --net \
	  $(BIN)/python -m tests.agents.offline $(BIN)/python -m pytest tests/agents $(ARGS)

function-calling: build build/agents/installed build/agents/model/SHA256SUMS
	$(BIN)/python -m benchmarks.function_calling --model "$(CURDIR)/build/agents/model" \
	  build/agents/python/lib/*/site-packages/bfcl_eval/data $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

# The confined engine cannot write bytecode, so it is compiled here.
build: .venv/built
	@$(BIN)/python -m compileall -q appliance

wheel: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) wheel --no-build-isolation --no-deps --wheel-dir dist .

bench: build
	$(BIN)/python -m benchmarks.compare $(ARGS)

# ARGS="answers|speed|tests --logs FOLDER". It works offline, and where there is no .venv it uses
# the packages that $(PYTHON) has: see docs/cuda.md.
gpu-check: $(if $(wildcard .venv),build)
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.cuda.gpu_check $(ARGS)

simulate: build
	$(BIN)/python -m tests.engine.simulation 100000

fuzz: build
	$(BIN)/python -m tests.fuzz.run $(ARGS)

soak: build
	$(BIN)/python -m tests.soak.load $(ARGS)
	$(BIN)/python -m tests.soak.store

# As root, with systemd-container and debootstrap: see docs/deploy.md.
systemd: build
	$(BIN)/python -m pytest tests/systemd/check_unit.py $(ARGS)

# As root, with buildah and debootstrap: see docs/deploy.md.
container: build
	deploy/check-container $(ARGS)

clean:
	rm -rf .venv build dist

.venv/runnable: requirements/build.txt requirements/run.txt
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet $(addprefix -r ,$^)
	@touch $@

.venv/installed: .venv/runnable requirements/dev.txt
	$(PIP) install --quiet -r requirements/dev.txt
	@touch $@

build/frameworks/installed: requirements/frameworks.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip --disable-pip-version-check install --quiet -r $<
	@touch $@

# Of bfcl-eval only the data is used.
build/agents/installed: requirements/agents.txt tests/agents/package.json
	install -D -m 644 tests/agents/package.json $(@D)/package.json
	npm install --prefix $(@D) --engine-strict --no-audit --no-fund
	$(PYTHON) -m venv $(@D)/python
	$(@D)/python/bin/python -m pip --disable-pip-version-check install --quiet -r $<
	$(@D)/python/bin/python -m pip --disable-pip-version-check install --quiet --no-deps bfcl-eval==2026.3.23
	@touch $@

build/agents/model/SHA256SUMS: | .venv/built
	$(BIN)/appliance fetch HuggingFaceTB/SmolLM3-3B $(@D)

# The kernels for every instruction set and GPU.
.venv/built: .venv/installed $(NATIVE)
	nvcc=$$($(BIN)/python csrc/cuda/find_nvcc.py) && CUDACXX=$$nvcc $(INSTALL)
	@touch $@ .venv/built-here

# Only those that this machine can run. With a folder of its own, no wheel inherits its choices.
.venv/built-here: .venv/runnable $(NATIVE)
	@rm -f .venv/built
	isa=$$($(BIN)/python -c "from appliance.ops.cpu.native import best_build; print(best_build())") && \
	nvcc=$$($(BIN)/python csrc/cuda/find_nvcc.py --if-gpu) && CUDACXX=$$nvcc $(INSTALL) \
	  -C build-dir=build/here -C cmake.define.APPLIANCE_CPU_MODULES=$$isa \
	  -C cmake.define.APPLIANCE_CUDA=$$([ -n "$$nvcc" ] && echo ON || echo OFF) \
	  -C cmake.define.CMAKE_CUDA_ARCHITECTURES=native
	@touch $@

var/keys: | .venv/built-here
	@mkdir -p var
	umask 077 && $(BIN)/appliance keygen dev --keys-file $@ > var/dev-secret
