# make demo    train a small GPT, plain and in half the memory (TEXT=file to choose the text)
# make test    run every test
# make lint    check formatting, lints and types; `make format` mends what it can
#
# Each sets up .venv first. PYTHON= names the interpreter to make it from; if that has PyTorch, it is used.

PYTHON ?= python3
BUILD ?= build/release
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

CXX_FILES = $(shell find include src python tests examples benchmarks -name '*.h' -o -name '*.cpp')
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python -DSLIMGRAD_DEVELOP=ON -DCMAKE_UNITY_BUILD=ON
JOBS ?= $(shell nproc)

.PHONY: demo build test test-cpp test-python lint format clean

demo: $(BUILD)/build.ninja
	cmake --build $(BUILD) -j $(JOBS) --target byte_gpt
	$(BUILD)/examples/byte_gpt $(if $(TEXT),"$(TEXT)")

build: $(BUILD)/build.ninja
	cmake --build $(BUILD) -j $(JOBS)

test: test-cpp test-python

test-cpp: build
	ctest --test-dir $(BUILD) --output-on-failure

test-python: build .venv/dev.stamp
	SLIMGRAD_BUILD_DIR=$(abspath $(BUILD)) $(BIN)/python -m pytest -q

lint: $(BUILD)/build.ninja .venv/dev.stamp
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check .
	ruff check .
	mypy

format: .venv/dev.stamp
	clang-format -i $(CXX_FILES)
	ruff check --fix-only .
	ruff format .

clean:
	rm -rf build python/slimgrad/*.so

$(BUILD)/build.ninja: | .venv/build.stamp
	$(CONFIGURE) -B $(BUILD) -DSLIMGRAD_PYTHON=ON

.venv/build.stamp: requirements-build.txt requirements-torch.txt
	tools/make_venv.sh "$(PYTHON)"
	touch $@

.venv/dev.stamp: requirements-dev.txt | .venv/build.stamp
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -c .venv/torch-version.txt torchvision
	touch $@
