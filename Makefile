# Every target runs from .venv, with the versions in requirements/. `make help` lists them.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
INSTALL := PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) install --verbose --no-build-isolation --no-deps --editable .
NATIVE := pyproject.toml CMakeLists.txt requirements/triton.txt $(shell find csrc -type f -not -name "*.pyc")
CXX_FILES = $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
READY := from appliance.commands.start import invitation; \
  print(invitation("http://127.0.0.1:8000", "SmolLM2-135M-Instruct", input()))

# $(call quietly,MESSAGE,COMMAND) prints the message, and a dot every two seconds while the command
# runs. The command's output goes to a file, whose end is shown if it fails.
quietly = @mkdir -p build; log=build/$(@F).log; printf '%s (%s) ' '$(1)' $$log; \
  ( while sleep 2 && kill -0 $$$$ 2>/dev/null; do printf .; done ) & dots=$$!; \
  ( $(2) ) >$$log 2>&1; status=$$?; kill $$dots; \
  if [ $$status = 0 ]; then echo ' done'; else echo ' failed'; tail -n 40 $$log; exit $$status; fi

.PHONY: help run test frameworks agents function-calling lint format build wheel bench gpu-check simulate fuzz soak systemd container clean

help: ## List these targets. Most of them pass ARGS="..." on to their program.
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-17s %s\n", $$1, $$2 }' Makefile

run: .venv/built-here .venv/openai var/keys ## Build for this machine, and serve a small model.
	@$(BIN)/python -m compileall -q appliance
	@( until $(BIN)/python -c "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); \
	    c.request('GET', '/health'); exit(c.getresponse().status != 200)" 2>/dev/null; \
	  do kill -0 $$$$ 2>/dev/null || exit; sleep 1; done; \
	  $(BIN)/python -c '$(READY)' < var/dev-secret ) & \
	exec $(BIN)/appliance start --config config/dev.toml

test: build ## Run the tests.
	$(BIN)/python -m pytest $(ARGS)

frameworks: build build/frameworks/installed ## Test with LangChain, LiteLLM and other client frameworks.
	APPLIANCE_PYTHON="$(CURDIR)/$(BIN)/python" build/frameworks/bin/python -m pytest -W default \
	  -o addopts="--import-mode=importlib --tb=short" tests/frameworks $(ARGS)

# The clients run with loopback as their only network.
agents: build build/agents/installed build/agents/model/SHA256SUMS ## Test with real coding agents and SmolLM3-3B.
	APPLIANCE_CLIENTS="$(CURDIR)/build/agents" unshare --user --map-root-user --net \
	  $(BIN)/python -m tests.agents.offline $(BIN)/python -m pytest tests/agents $(ARGS)

function-calling: build build/agents/installed build/agents/model/SHA256SUMS ## Score tool calls on Berkeley's function calling cases.
	$(BIN)/python -m benchmarks.function_calling --model "$(CURDIR)/build/agents/model" \
	  build/agents/python/lib/*/site-packages/bfcl_eval/data $(ARGS)

lint: .venv/installed ## Check the format, the types and the imports.
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/installed ## Format the Python and C++ sources.
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

# The confined engine cannot write bytecode, so it is compiled here.
build: .venv/built ## Build the kernels for every instruction set and GPU.
	@$(BIN)/python -m compileall -q appliance

wheel: .venv/installed ## Build a wheel in dist/.
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) wheel --no-build-isolation --no-deps --wheel-dir dist .

bench: build ## Compare the speed on this CPU with that of other servers.
	$(BIN)/python -m benchmarks.compare $(ARGS)

# This works offline. Where there is no .venv, it uses the packages that $(PYTHON) has.
gpu-check: $(if $(wildcard .venv),build) ## Check the answers and the speed on this machine's GPU.
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.cuda.gpu_check $(ARGS)

simulate: build ## Run the scheduler and the cache through random traffic.
	$(BIN)/python -m tests.engine.simulation 100000

fuzz: build ## Send a server malformed requests.
	$(BIN)/python -m tests.fuzz.run $(ARGS)

soak: build ## Keep a server and its store under load for a long time.
	$(BIN)/python -m tests.soak.load $(ARGS)
	$(BIN)/python -m tests.soak.store

# This needs systemd-container and debootstrap.
systemd: build ## Test the unit under a real systemd, as root.
	$(BIN)/python -m pytest tests/systemd/check_unit.py $(ARGS)

# This needs buildah and debootstrap.
container: build ## Build and test the container image, as root.
	deploy/check-container $(ARGS)

clean: ## Remove .venv and everything that was built.
	rm -rf .venv build dist

.venv/runnable: requirements/build.txt requirements/run.txt
	$(call quietly,Installing the Python packages,$(PYTHON) -m venv .venv && $(PIP) install $(addprefix -r ,$^))
	@touch $@

# The server does not need the OpenAI SDK, but the README's example does.
.venv/openai: .venv/runnable requirements/dev.txt
	$(call quietly,Installing the OpenAI SDK,$(PIP) install --constraint requirements/dev.txt openai)
	@touch $@

.venv/installed: .venv/runnable requirements/dev.txt
	$(PIP) install --quiet -r requirements/dev.txt
	@touch $@

build/frameworks/installed: requirements/frameworks.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip --disable-pip-version-check install --quiet -r $<
	@touch $@

# Only the data of bfcl-eval is used, so it is installed without its dependencies.
build/agents/installed: requirements/agents.txt tests/agents/package.json
	install -D -m 644 tests/agents/package.json $(@D)/package.json
	npm install --prefix $(@D) --engine-strict --no-audit --no-fund
	$(PYTHON) -m venv $(@D)/python
	$(@D)/python/bin/python -m pip --disable-pip-version-check install --quiet -r $<
	$(@D)/python/bin/python -m pip --disable-pip-version-check install --quiet --no-deps bfcl-eval==2026.3.23
	@touch $@

build/agents/model/SHA256SUMS: | .venv/built
	$(BIN)/appliance fetch HuggingFaceTB/SmolLM3-3B $(@D)

.venv/built: .venv/installed $(NATIVE)
	nvcc=$$($(BIN)/python csrc/cuda/find_nvcc.py) && CUDACXX=$$nvcc $(INSTALL)
	@touch $@ .venv/built-here

# This builds only the kernels that this machine can run. It has a build folder of its own, so that
# no wheel inherits that choice. If the AMX kernels fail their check, a start uses the AVX-512 ones.
.venv/built-here: .venv/runnable $(NATIVE)
	@rm -f .venv/built
	$(call quietly,Compiling the kernels,isa=$$($(BIN)/python -c "from appliance.ops.cpu.native import best_build; print(best_build())") && \
	nvcc=$$($(BIN)/python csrc/cuda/find_nvcc.py --if-gpu) && CUDACXX=$$nvcc $(INSTALL) \
	  -C build-dir=build/here -C cmake.define.APPLIANCE_CPU_MODULES="$$(echo $$isa | sed 's/avx512_amx/&;avx512/')" \
	  -C cmake.define.APPLIANCE_CUDA=$$([ -n "$$nvcc" ] && echo ON || echo OFF) \
	  -C cmake.define.CMAKE_CUDA_ARCHITECTURES=native)
	@touch $@

var/keys: | .venv/built-here
	@mkdir -p var
	@umask 077 && $(BIN)/appliance keygen dev --keys-file $@ > var/dev-secret
