# make demo         train a small GPT, plain and in half the memory (TEXT=file to choose the text)
# make test         run every test
# make test-full    also the sweeps in whole, which takes about half an hour
# make lint         check formatting, lints and types; `make format` mends what it can
#
# Each sets up .venv first. PYTHON= names the interpreter to make it from; if that has PyTorch, it is used.

PYTHON ?= python3
BUILD ?= build/release
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

CXX_FILES = $(shell find include src python tests examples benchmarks -name '*.h' -o -name '*.cpp')
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python -DSLIMGRAD_DEVELOP=ON -DCMAKE_UNITY_BUILD=ON
JOBS ?= $(shell nproc)

.PHONY: demo build test test-full test-cpp test-python test-asan test-tsan bench lint format clean

demo: $(BUILD)/build.ninja
	cmake --build $(BUILD) -j $(JOBS) --target byte_gpt
	$(BUILD)/examples/byte_gpt $(if $(TEXT),"$(TEXT)")

build: $(BUILD)/build.ninja
	cmake --build $(BUILD) -j $(JOBS)

test: test-cpp test-python

test-full: test-cpp
	$(MAKE) test-python PYTEST_FLAGS='--full -rP'

test-cpp: build
	ctest --test-dir $(BUILD) --output-on-failure

test-python: build .venv/dev.stamp
	SLIMGRAD_BUILD_DIR=$(abspath $(BUILD)) $(BIN)/python -m pytest -q $(PYTEST_FLAGS)

# The C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer.
test-asan: | .venv/build.stamp
	$(CONFIGURE) -B build/asan -DSLIMGRAD_SANITIZE=address,undefined -DCMAKE_UNITY_BUILD_BATCH_SIZE=32
	cmake --build build/asan -j $(JOBS) --target plan_test slimgrad_test
	SLIMGRAD_PAGE_POOL=0 ctest --test-dir build/asan -j $(JOBS) --output-on-failure

# The threaded ones under ThreadSanitizer, which can't see the locks inside LibTorch and OpenMP.
test-tsan: | .venv/build.stamp
	$(CONFIGURE) -B build/tsan -DSLIMGRAD_SANITIZE=thread -DCMAKE_UNITY_BUILD_BATCH_SIZE=32
	cmake --build build/tsan -j $(JOBS) --target slimgrad_test
	OMP_NUM_THREADS=1 TSAN_OPTIONS=ignore_noninstrumented_modules=1 \
		build/tsan/tests/cpp/slimgrad_test --gtest_filter='*Thread*'

bench: build .venv/dev.stamp
	python benchmarks/training.py
	python benchmarks/overhead.py
	python benchmarks/skip_init.py

lint: .venv/dev.stamp
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check .
	ruff check .
	mypy
	python tools/tidy.py $(JOBS)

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
