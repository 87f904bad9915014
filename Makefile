# See docs/building.md. Every target works from a bare clone.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000

ifdef TARGET
export LONGTAIL_TARGET := $(TARGET)
endif
export PATH := $(CURDIR)/.venv/bin:$(PATH)
python := .venv/bin/python
# tests/support/tiers.py forms the groups, and puts them in order.
pytest := $(python) -m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: help serve dev test-quick test test-all lint wheel check-sm70 cuda-toolkit check-hip check-dtk hip-toolkit gpu-check bench rebase venv
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 14

# Left alone, the cpu engine would take most of the machine's memory for its KV cache.
ifeq ($(findstring -memory-,$(ARGS)),)
serve: export VLLM_CPU_KVCACHE_SPACE ?= 2
endif
serve: export GLOO_SOCKET_IFNAME ?= lo
serve: export VLLM_HOST_IP ?= 127.0.0.1
serve: venv ## build for this machine and serve MODEL on PORT, passing ARGS to `vllm serve`
	@$(python) -m tools.develop engine
	.venv/bin/vllm serve "$(MODEL)" --host 127.0.0.1 --port "$(PORT)" $(ARGS)

dev: venv ## set up .venv, with the fork installed and our Python editable
	@$(python) -m tools.develop engine tools

test-quick test test-all: dev cuda-toolkit hip-toolkit lint

test-quick: ## set up, lint, and run the tests that start no engine (ARGS go to pytest)
	$(pytest) -m "not (engine or slow or exhaustive)" $(ARGS)

test: ## what CI runs: those, and one engine for each distinct path
	$(pytest) -m "not exhaustive" $(ARGS)

test-all: ## every test, upstream's tests of the files that we patch, and the full wheels
	$(pytest) $(ARGS)
	$(python) -m tools.upstream_tests
	$(MAKE) check-sm70
	$(MAKE) check-hip check-dtk TARGET=gfx906

lint: venv ## run ruff, mypy, the check of imports between layers and the patch check
	@$(python) -m tools.develop requirements tools
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy
	$(python) -m tools.check_imports
	$(python) -m tools.patches check

wheel: venv ## build a wheel for TARGET in dist/
	@$(python) -m tools.wheel

check-sm70: cuda-toolkit ## build the full sm70 wheel and inspect it, with no card
	@$(python) -m tools.develop torch tools
	wheel=$$(LONGTAIL_TARGET=sm70 $(python) -m tools.wheel) && \
	  $(python) -m tools.checks.sm70_wheel "$$wheel" && \
	  $(python) -m tools.wheel_check "$$wheel"

cuda-toolkit: venv ## fetch CUDA 12 into the cache, unless the machine has it
	@$(python) -m tools.sm70.toolkit install

check-hip: hip-toolkit ## build the full wheel for TARGET (gfx906) and inspect it, with no card
	wheel=$$(LONGTAIL_TARGET=$(or $(TARGET),gfx906) $(python) -m tools.wheel) && \
	  $(python) -m tools.checks.hip_wheel "$$wheel" && \
	  $(python) -m tools.wheel_check "$$wheel"

check-dtk: hip-toolkit ## build a Hygon wheel against a fake DTK, and inspect it
	$(python) -m tools.checks.dtk_build

# The cross compiler takes HIP's headers from Triton, which comes with torch.
hip-toolkit: venv ## fetch a HIP cross compiler into the cache, unless the machine has ROCm
	@$(python) -c 'import importlib.util as u; raise SystemExit(not u.find_spec("triton"))' || \
	  LONGTAIL_TARGET=cpu $(python) -m tools.develop torch
	@$(python) -m tools.hip.toolkit install $(addprefix --targets=,$(filter gfx%,$(TARGET)))

gpu-check: venv ## on a real card: kernel tests and benchmarks, into one report
	@$(python) -m tools.develop torch tools
	$(python) -m tools.gpu_check $(ARGS)

bench: dev cuda-toolkit hip-toolkit ## print our kernels' modelled ceilings beside upstream's, and plot them
	$(python) -m benchmarks.ceilings $(ARGS)
	$(python) -m benchmarks.whole_step

rebase: venv ## move the pin and the patches to upstream's VERSION (ARGS=--dry-run only reports)
	@$(python) -m tools.patches rebase "$(VERSION)" $(ARGS)

venv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 9))' || \
	  { echo "error: $(PYTHON) is not Python 3.9 or newer. Install one with its venv module, and name it: make PYTHON=python3.9"; exit 1; } >&2
	@python=$$($(PYTHON) -m tools.interpreter) && "$$python" -m tools.bootstrap
