# make demo         train a small GPT, plain and in half the memory (TEXT=file to choose the text)
# make wheels       a wheel in dist/ that needs no compiler beside the PyTorch versions in TORCH_VERSIONS=
# make test         run the tests, with a sample of each sweep
# make test-full    also the sweeps in whole, which takes about half an hour
# make test-gpu     the tests of the device path on a CUDA GPU, if there is one
# make bench        peaks and times (DEVICE=cuda for a GPU)
# make lint         check formatting, lints and types; `make format` mends what it can
#
# Most set up .venv first. PYTHON= names the interpreter to make it from; if that has PyTorch, it is used.
# The two for a GPU download nothing: unless `make test` has set up .venv, they use that interpreter as it is.
# DEVICE=testdev rehearses either on the test accelerator.

PYTHON ?= python3
BUILD ?= build/release
DEVICE ?= cpu
CMAKE_FLAGS ?=
TORCH_VERSIONS ?= 2.11.0 2.13.0 2.16.0
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(CURDIR)/.venv/borrowed:$(PATH)
# Packages are installed without bytecode. Unless Python may cache it, each process of a test compiles PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

CXX_FILES = $(shell find include src python tests examples benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu')
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python -DSLIMGRAD_DEVELOP=ON
SANITIZED = -DSLIMGRAD_CUDA=OFF -DCMAKE_UNITY_BUILD_BATCH_SIZE=32
JOBS ?= $(shell nproc)
# Each process still runs its kernels on every core, so idle threads must sleep and not spin.
TEST_JOBS ?= 2
PYTEST = OMP_WAIT_POLICY=passive SLIMGRAD_BUILD_DIR=$(abspath $(BUILD)) $(BIN)/python -m pytest -q

GPU = $(if $(filter cpu,$(DEVICE)),cuda,$(DEVICE))
ifneq ($(and $(wildcard .venv/dev.stamp),$(wildcard $(BUILD)/build.ninja)),)
ON_GPU = tools/on_gpu.sh $(GPU) "$(BIN)/python" "$(BUILD)" $(JOBS)
else
ON_GPU = CMAKE_FLAGS="$(CMAKE_FLAGS)" tools/on_gpu.sh $(GPU) "$(PYTHON)" build/gpu $(JOBS)
endif

.PHONY: demo build wheels test test-full test-cpp test-python test-accelerator test-oldest test-gpu test-asan test-tsan
.PHONY: bench lint format clean

demo: $(BUILD)/build.ninja
	cmake --build $(BUILD) -j $(JOBS) --target byte_gpt
	$(BUILD)/examples/byte_gpt $(if $(TEXT),"$(TEXT)")

build: $(BUILD)/build.ninja
	cmake --build $(BUILD) -j $(JOBS)

# This needs no PyTorch that runs, so it has an environment of its own.
wheels:
	$(PYTHON) -m venv --clear build/wheels/env
	build/wheels/env/bin/python -m pip install --quiet -r requirements-build.txt
	PATH="$(CURDIR)/build/wheels/env/bin:$$PATH" python tools/wheels.py --jobs $(JOBS) $(TORCH_VERSIONS)

test: test-cpp test-python test-accelerator

test-full: test-cpp test-accelerator
	$(MAKE) test-python PYTEST_FLAGS='--full -rP'

test-cpp: build
	ctest --test-dir $(BUILD) --output-on-failure

# Status 5 means that PYTEST_FLAGS has selected no test of that part.
test-python: build .venv/dev.stamp
	$(PYTEST) -n $(TEST_JOBS) --dist loadfile --no-loadscope-reorder -m 'not alone' $(PYTEST_FLAGS) || [ $$? = 5 ]
	$(PYTEST) -m alone tests/python/paging $(PYTEST_FLAGS) || [ $$? = 5 ]

# A process has one accelerator, so the tests on the host-backed one run in their own.
test-accelerator: build .venv/dev.stamp
	$(PYTEST) -n $(TEST_JOBS) --dist loadfile tests/accelerator

# A plain `pip install` and the first import, which compiles the extension, beside the oldest PyTorch.
test-oldest: .venv/dev.stamp
	tools/test_oldest_torch.sh $(BIN)/python 2.11.0 0.26.0

test-gpu:
	@$(ON_GPU) -m pytest -q -rs $(PYTEST_FLAGS) tests/python/kernels/test_cuda_kernels.py tests/accelerator

# The C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer.
test-asan: | .venv/build.stamp
	$(CONFIGURE) -B build/asan -DSLIMGRAD_SANITIZE=address,undefined $(SANITIZED)
	cmake --build build/asan -j $(JOBS) --target plan_test slimgrad_test accelerator_test
	SLIMGRAD_PAGE_POOL=0 ctest --test-dir build/asan -j $(JOBS) --output-on-failure

# The threaded ones under ThreadSanitizer, which can't see the locks inside LibTorch and OpenMP.
test-tsan: | .venv/build.stamp
	$(CONFIGURE) -B build/tsan -DSLIMGRAD_SANITIZE=thread $(SANITIZED)
	cmake --build build/tsan -j $(JOBS) --target slimgrad_test
	OMP_NUM_THREADS=1 TSAN_OPTIONS=ignore_noninstrumented_modules=1 \
		build/tsan/tests/cpp/slimgrad_test --gtest_filter='*Thread*'

ifeq ($(DEVICE),cpu)
bench: build .venv/dev.stamp
	python benchmarks/training.py
	python benchmarks/setups.py
	python benchmarks/tiles.py
	python benchmarks/offload.py
	python benchmarks/paging.py
	python benchmarks/overhead.py
	python benchmarks/scaling.py
	python benchmarks/forecasts.py
	python benchmarks/skip_init.py
else
bench:
	@$(ON_GPU) benchmarks/accelerator.py --device $(DEVICE)
endif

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
	rm -rf build python/slimgrad/*.so python/slimgrad/*.so.txt

$(BUILD)/build.ninja: | .venv/build.stamp
	$(CONFIGURE) -B $(BUILD) -DSLIMGRAD_PYTHON=ON $(CMAKE_FLAGS)

.venv/build.stamp: requirements-build.txt requirements-torch.txt
	tools/make_venv.sh "$(PYTHON)"
	touch $@

.venv/dev.stamp: requirements-dev.txt | .venv/build.stamp
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt -c .venv/torch-version.txt torchvision
	touch $@
