PYTHON ?= python3
BIN := .venv/bin
# mypy and import-linter need the root under its package name.
ALIAS := $(CURDIR)/.venv/alias
COMPAT := .venv/compat
TOOLS = $(shell $(BIN)/python -c "import platformdirs; print(platformdirs.user_cache_dir('underglass'))")
HEXAGON_COMPILER = $(shell $(BIN)/python -c \
	"from underglass.export.verification import accelerators; print(accelerators.HEXAGON_COMPILER_REQUIREMENT)")
# Unlike pip, uv leaves modules uncompiled. Where Python may not write its cache, each command would compile them anew.
INSTALL := $(BIN)/uv pip install --quiet $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)
# The files run in the order of tests/conftest.py.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-fast lint docs targets compat benchmarks

demo: .venv/.base
	$(BIN)/python export/to_tflite.py --network photo --overwrite
	$(BIN)/underglass demo --model out/toled-photo-2048x1024-int8.tflite --overwrite

test: lint
	$(PYTEST)

test-fast: lint
	$(PYTEST) -m "not slow"

docs: .venv/.dev
	$(BIN)/python docs/generate_reference.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p "$(ALIAS)" && ln -sfn "$(CURDIR)" "$(ALIAS)/underglass"
	cd "$(ALIAS)" && ../bin/mypy --config-file underglass/pyproject.toml -p underglass
	cd "$(ALIAS)" && ../bin/lint-imports --config underglass/pyproject.toml --no-cache

# Needs an idle machine. MEASURE takes further options, as in MEASURE="--baseline other.onnx".
benchmarks: .venv/.base
	$(BIN)/underglass measure --output docs/benchmarks.json --overwrite $(MEASURE)

# What `verify --target` needs, on Linux x86-64.
targets: .venv/.base
	$(INSTALL) --python $(BIN)/python --editable ".[npu]"
	$(INSTALL) --python $(BIN)/python --no-deps --target "$(TOOLS)/hexagon-compiler" $(HEXAGON_COMPILER)
	micromamba create --quiet --yes --prefix "$(TOOLS)/vulkan" --channel conda-forge mesa-lavapipe libvulkan-loader

compat: .venv/.base $(COMPAT)/bin/onnx2tf
	$(BIN)/underglass compat $(COMPAT) --size 1024x512

# tflite-runtime needs NumPy 1, and Python 3.11 at most. This onnx2tf declares none of its dependencies.
$(COMPAT)/bin/onnx2tf: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.11 $(COMPAT)
	$(INSTALL) --python $(COMPAT)/bin/python onnx2tf==1.28.8 tensorflow==2.19.0 tflite-runtime==2.14.0 numpy==1.26.4 \
		ai-edge-litert==2.1.0 onnx==1.19.1 onnx-graphsurgeon onnxruntime==1.23.0 onnxsim==0.4.36 psutil sng4onnx tf-keras==2.19.0

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.base: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --editable ".[dev]"
	touch .venv/.base $@

include android_demo/android.mk
