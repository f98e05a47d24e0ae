# h5py, onnxruntime and scikit-image have no build for a later one.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
TOOLS := .tools/bin/helm
TOOL_PACKAGES := minio-server buf grpcurl docker-compose kubernetes-helm kubernetes-server kubernetes-client etcd postgresql
EXPORTED_PROTOS ?= out/protos
LOAD_SECONDS ?= 300
CHAOS_RUNS ?= 10
CHAOS_SEED ?= 1
PEERS := .venv/peers
IMAGES ?= gateway tiling statistics prefect training inference attribution segmentation worker torchserve
IMAGE_PREFIX ?= histoaudit-
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
# Or: buildah build --layers --format docker
BUILDER ?= docker build
SEGMENTER := out/consep.safetensors
SITE_PACKAGES = $$($(abspath $(BIN))/python -c 'import site; print(site.getsitepackages()[0])')
# googleapis-common-protos ships operations.proto under another name.
PROTO_PATHS = -Iprotos -I$(SITE_PACKAGES) \
	-Igoogle/longrunning/operations.proto=$(SITE_PACKAGES)/google/longrunning/operations_proto.proto
PROTOC = PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc $(PROTO_PATHS) protos/histoaudit/v1/*.proto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1)
DESCRIBE = $(abspath $(BIN))/python -m grpc_tools.protoc $(PROTO_PATHS) protos/histoaudit/v1/*.proto \
	--include_imports --include_source_info --descriptor_set_out=$(1)
BUF_OPTIONS = --config protos/buf.yaml --path histoaudit
RELEASE = $(shell git tag --list 'v[0-9]*' --sort=-version:refname 2>/dev/null | head -1)

export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: install demo paper test test-slow fuzz lint lint-protos export-protos stubs check-stubs tools images test-images nuclei bench bench-long bench-gpu test-gpu bench-limits bench-gateway chaos calibrate calibrate-scores calibrate-bags calibrate-pixels lock

install: $(INSTALLED)

$(INSTALLED): .python-version pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[all,dev]"
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/oracles tiatoolbox==2.1.3 # it pins an older torch
	touch $@

demo: install
	$(BIN)/histoaudit demo --out out/demo

paper: install
	$(BIN)/histoaudit demo --paper --out out/paper

# Two workers share the cores, so idle OpenMP threads must sleep and not spin.
test: lint tools
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: install
	$(BIN)/pytest -m slow

fuzz: install
	FUZZ_ROUNDS=10000 FUZZ_SEED=$${FUZZ_SEED:-1} $(BIN)/pytest tests/study/test_hostile_files.py -k damaged

lint: check-stubs lint-protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# buf reads descriptor sets, since the imported protos lie in Python packages. The released ones are the newest tag's.
lint-protos: install tools
	@if ! command -v buf >/dev/null; then echo "buf is missing, so the protos were not checked."; test "$$CI" != true; exit; fi; \
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	$(call DESCRIBE,$$work/new.binpb); \
	buf lint $$work/new.binpb $(BUF_OPTIONS); \
	if [ -z "$(RELEASE)" ]; then echo "No release is tagged, so no change to the protos can break one."; exit; fi; \
	git archive --output $$work/released.tar $(RELEASE) protos; \
	(cd $$work && tar -xf released.tar && $(call DESCRIBE,released.binpb)); \
	buf breaking $$work/new.binpb --against $$work/released.binpb $(BUF_OPTIONS)

stubs: install
	$(call PROTOC,protos)

export-protos: install
	mkdir -p $(addprefix $(EXPORTED_PROTOS)/,histoaudit/v1 google/api google/rpc google/longrunning)
	cp protos/histoaudit/v1/gateway.proto $(EXPORTED_PROTOS)/histoaudit/v1
	for folder in google/api google/rpc; do cp $(SITE_PACKAGES)/$$folder/*.proto $(EXPORTED_PROTOS)/$$folder; done
	cp $(SITE_PACKAGES)/google/longrunning/operations_proto.proto $(EXPORTED_PROTOS)/google/longrunning/operations.proto

check-stubs: install
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(call PROTOC,$$fresh) && \
	diff -r -x '*.proto' -x __init__.py -x py.typed -x __pycache__ $$fresh/histoaudit protos/histoaudit \
	|| { echo "The gRPC stubs are stale: run 'make stubs'."; exit 1; }

# These programs are not on PyPI. Without micromamba, the tests that need them skip.
tools: $(TOOLS)

$(TOOLS):
	@if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --channel conda-forge $(TOOL_PACKAGES); \
	else echo "micromamba is missing, so these were not installed: $(TOOL_PACKAGES)."; fi

images:
	set -e; for name in $(IMAGES); do \
		$(BUILDER) --file deploy/Dockerfile --target $$name --tag $(IMAGE_PREFIX)$$name:$(TAG) $(BUILD_OPTIONS) .; \
	done

# It needs root, and builds Debian itself, so it needs neither an engine nor a registry.
test-images: install tools
	command -v buildah && command -v debootstrap \
		|| { apt-get update -qq && apt-get install -y -qq --no-install-recommends buildah debootstrap netavark; }
	$(BIN)/pytest -m images tests/deploy/test_images.py

nuclei: $(SEGMENTER)
	$(BIN)/python -m benchmarks.nuclei_accuracy $(SEGMENTER)
	$(BIN)/python -m benchmarks.nuclei_speed $(SEGMENTER)

$(SEGMENTER): | install
	$(BIN)/histoaudit nuclei train ../shared/data/nuclei/consep/index.csv --types other,inflammatory,epithelial,spindle --out $@

bench: install tools $(PEERS)
	$(BIN)/python -m benchmarks.speed --write $(PARTS)

bench-long: install
	$(BIN)/python -m benchmarks.speed --write sampling fan_out

# Their other dependencies are the product's too.
$(PEERS): | install
	$(BIN)/pip install --quiet --no-deps --target $@ pyvips==3.2.0 pyvips-binary==8.18.8 \
		rapidstats==0.4.2 polars==2.2.0 polars-runtime-32==2.2.0

# These two install nothing: a GPU host needs only torch, torchvision, numpy, numba, pyarrow and pytest.
ON_GPU_HOST = PYTHONPATH=services $(or $(wildcard $(BIN)/python),python3)

bench-gpu:
	$(ON_GPU_HOST) -m benchmarks.speed.gpu $(OPTIONS)

test-gpu:
	$(ON_GPU_HOST) -m pytest --noconftest tests/gpu/test_passes.py

bench-limits: install
	$(BIN)/python -m benchmarks.score_tables
	$(BIN)/python -m benchmarks.inputs
	$(BIN)/python -m benchmarks.large_slide

bench-gateway: install
	$(BIN)/python -m benchmarks.gateway_load --seconds $(LOAD_SECONDS)

chaos: install tools
	$(BIN)/python -m benchmarks.chaos --runs $(CHAOS_RUNS) --seed $(CHAOS_SEED)

calibrate: calibrate-scores calibrate-bags calibrate-pixels

calibrate-scores calibrate-bags calibrate-pixels: calibrate-%: install
	$(BIN)/python -m benchmarks.calibration.$* --write

lock: install
	$(BIN)/pip freeze --exclude-editable > constraints.txt
