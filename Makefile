# Every target sets up what it needs. Python and pip are enough: uv finds or fetches Python 3.12.

PYTHON ?= python3
UV := $(or $(shell command -v uv),.bootstrap/bin/uv)
BIN := .venv/bin
# Each target prints its slowest tests, and records every test's duration in .pytest_cache/TARGET.xml.
PYTEST = pytest -q -n 2 --dist worksteal --durations=25 --junitxml=.pytest_cache/$@.xml

# Without stored bytecode, each process that a test starts spends seconds on compiling its imports.
unexport PYTHONDONTWRITEBYTECODE

# CUDA 13 needs driver 580 and compute capability 7.5, which a V100 lacks. One build serves all of
# a machine's GPUs, so the oldest decides. A GPU whose capability is unknown counts as old.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| awk '$$1 + 0 < 7.5 { old = 1 } END { print (NR && !old && $(DRIVER) >= 580) ? ",cuda" : ",cuda12" }'))

.PHONY: train test lint test-quick test-pinned test-slow test-gpu setup wheel wrong-cuda \
	newest test-newest test-newest-numerics test-newest-internals

train: setup
	$(BIN)/jaxmp train $(ARGS)

test: lint test-pinned test-newest $(if $(DRIVER),test-gpu)

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Compiling takes much of the time, so XLA's CPU back end has its defaults only in test-newest-numerics.
# Lowering is a little quicker without the Python traceback of each operation.
QUICK_COMPILER := JAX_TRACEBACK_IN_LOCATIONS_LIMIT=0 \
	XLA_FLAGS='--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1 --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true'

test-pinned: .venv/.tools
	JAX_PLATFORMS=cpu $(QUICK_COMPILER) $(BIN)/$(PYTEST) -m "not slow"

test-slow: .venv/.tools
	JAX_PLATFORMS=cpu $(QUICK_COMPILER) $(BIN)/$(PYTEST) -m slow

# This leaves out the large meshes, the signal and multi-process jobs, and most runs of the command.
test-quick: lint
	JAX_PLATFORMS=cpu $(QUICK_COMPILER) $(BIN)/$(PYTEST) jaxmp kernels \
		$(addprefix tests/,config data kernels nn optim parallel tasks utils) \
		$(addprefix tests/engine/test_,init.py own_models.py schedule.py stash.py) \
		$(addprefix tests/models/test_,generation.py hugging_face_files.py new_family.py) \
		tests/checkpoint/test_saving.py tests/peft/test_methods.py tests/plan/test_plan_memory.py \
		tests/docs/test_references.py tests/test_released_interface.py \
		--ignore tests/optim/test_zero.py -k "not uneven_model"

test-newest: test-newest-numerics test-newest-internals

newest: | $(UV)
	$(UV) venv --quiet --allow-existing .venv-newest
	$(UV) pip install --quiet --python .venv-newest --upgrade --editable '.[hf]' --group test
	$(UV) pip list --quiet --python .venv-newest | grep -E '^(jax|flax|optax|orbax-checkpoint) '

test-newest-numerics: newest
	JAX_PLATFORMS=cpu .venv-newest/bin/$(PYTEST) kernels tests/kernels tests/parallel \
		--ignore tests/parallel/test_sharded_parameters.py \
		$(addprefix tests/optim/test_,adamw.py conditional_wrappers.py optax_contract.py orbax.py tree_map_params.py)

# The pipeline, the planner, checkpoints and the kernels' lowering lean most on JAX's and Orbax's internals.
# The tests that are left out here still run in test-pinned.
LONG_TESTS := each_recipe_has_the_reference_gradient or nothing_is_recomputed \
	or a_plain_model_follows or masks_are_the_same or continued_run_keeps or only_an_embeddings_padding \
	or each_full_size_presets or the_state_is_what_devices
test-newest-internals: newest
	JAX_PLATFORMS=cpu $(QUICK_COMPILER) .venv-newest/bin/$(PYTEST) \
		$(addprefix tests/engine/test_,flax_state.py functional.py init.py pipeline.py stash.py) \
		$(addprefix tests/plan/test_,plan.py plan_memory.py) \
		$(addprefix tests/checkpoint/test_,checkpoints.py saving.py) \
		tests/parallel/test_sharded_parameters.py tests/trainer/test_gpus.py -m "not pinned_only and not slow" \
		-k "not ($(LONG_TESTS))"

test-gpu: .venv/.tools
	XLA_PYTHON_CLIENT_PREALLOCATE=false JAX_PLATFORMS=cuda,cpu $(BIN)/pytest -q -m gpu

setup: .venv/.installed

wheel: | $(UV)
	$(UV) build --wheel

# The two builds overwrite each other's libraries, so CUDA 12 cannot be added beside CUDA 13.
WRONG_CUDA := $(and $(findstring cuda12,$(CUDA)),$(wildcard .venv/lib/*/site-packages/jax_cuda13_plugin))

.venv/.installed: pyproject.toml constraints.txt $(if $(WRONG_CUDA),wrong-cuda) | $(UV)
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip install --python .venv --constraint constraints.txt --editable '.[hf,plot,tensorboard,wandb$(CUDA)]'
	touch $@

wrong-cuda:
	$(error .venv has JAX for CUDA 13, but this machine needs CUDA 12. Remove .venv, and run make again)

.venv/.tools: .venv/.installed
	$(UV) pip install --python .venv --constraint constraints.txt --group test --group lint
	touch $@

# From outside the checkout, where .python-version cannot send pyenv to a Python that is missing.
.bootstrap/bin/uv:
	cd / && $(PYTHON) -m pip install --quiet --target '$(CURDIR)/.bootstrap' uv
