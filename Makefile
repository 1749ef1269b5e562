# Each target first installs what it needs: Debian packages (through sudo, unless you are root), Rust through
# rustup if it is missing or too old, and Python tools under target/.

RUST := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
BUILD_PACKAGES := build-essential ca-certificates curl libhwloc-dev libudev-dev pkg-config
DISK_PACKAGES := e2fsprogs libfuse3-dev mount python3 xfsprogs
TEST_PACKAGES := $(DISK_PACKAGES) nodejs openssh-client openssl procps python3-numpy python3-torch python3-venv strace util-linux
GUEST_PACKAGES := e2fsprogs gcc python3 util-linux
PYTHON_TOOLS := mypy==2.5.0 pytest==9.2.0 ruff==0.17.8 fsspec safetensors pydantic 'langgraph==1.*' langgraph-checkpoint-conformance
FRAMEWORK_PACKAGES := 'transformers==5.*' accelerate 'lightning>=2.6,<3' s3fs torchdata
EXAMPLE_PACKAGES := huggingface_hub numpy 'onnxruntime==1.*' 'tokenizers==1.*'
PYTHON_SOURCES := $(wildcard tests/powercut benches/*.py examples/*.py examples/*/*.py) python/smpdc python/benchmarks tests/layout.py

FUZZ_SECONDS := 600
FUZZ_TARGETS := json messagepack compact log checkpoint
# The coverage that libFuzzer steers by. Stable Rust has it, so cargo-fuzz and a nightly are not needed.
FUZZ_FLAGS := -Cpasses=sancov-module \
  $(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)
FUZZ_BINARIES = target/fuzz/$(shell rustc --print host-tuple)/debug/examples

# Cargo's, for `demo`, `build`, `wheel`, `deb` and `test-install`.
PROFILE := release
PROGRAM = target/$(PROFILE:dev=debug)/smpdc
WHEEL_TOOLS := 'auditwheel==6.*' 'maturin[patchelf]>=1.17,<2' wheel

# These need idle cores: their clients give up a shortcut, or the daemon, when they are kept waiting.
ALONE_TESTS := bench::large_domains copies::steps_that_read handovers::a_cycle_spends handovers::a_stopped_executor

VENV := target/venv
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
export PATH := $(HOME)/.cargo/bin:$(PATH):$(CURDIR)/target/peers

define install_packages
@dpkg-query -W -f '$${Status}\n' $(1) 2>&1 | grep -qv 'ok installed' || exit 0; \
$(SUDO) apt-get update -q && $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $(1)
endef

.PHONY: demo example-cards build wheel deb test build-tests test-alone test-rust test-python test-frameworks test-guest test-install lint evidence fuzz bench bench-footprint bench-python bench-slow-disk setup peers setup-etcd setup-peer setup-postgres setup-tests
.NOTPARALLEL:

demo: setup
	cargo build --profile $(PROFILE) --locked --bins --example demo
	$(dir $(PROGRAM))examples/demo $(PROGRAM)

# It downloads a model of 90 MB from Hugging Face.
example-cards: setup
	$(call install_packages,openssh-client python3-venv)
	cargo build --locked
	@test -d target/example || python3 -m venv target/example
	@target/example/bin/pip install --quiet --disable-pip-version-check $(EXAMPLE_PACKAGES) ./python
	SMPDC_BIN=target/debug/smpdc target/example/bin/python examples/embedder/release.py

build: setup
	cargo build --profile $(PROFILE) --locked

wheel: build
	$(call install_packages,python3-venv)
	@test -d target/wheel-tools || /usr/bin/python3 -m venv target/wheel-tools
	@target/wheel-tools/bin/pip install --quiet --disable-pip-version-check $(WHEEL_TOOLS)
	PATH=$(CURDIR)/target/wheel-tools/bin:$$PATH packaging/build-wheel $(PROFILE) target/wheels

deb: build
	packaging/build-deb $(PROGRAM) target/deb

test: setup
	tests/run $(ALSO)

# The programs too. `cargo build` would compile much of them again, with other features.
build-tests: setup
	cargo test --workspace --locked --no-run

test-alone: build-tests
	cargo test --workspace --locked --test daemon -- --test-threads 1 $(ALONE_TESTS)

test-rust: build-tests setup-tests peers
	cargo test --workspace --locked -- $(addprefix --skip ,$(ALONE_TESTS))

# The tests and examples run on the installed package.
test-python: build-tests setup-tests setup-etcd
	SMPDC_BIN=$(CURDIR)/target/debug/smpdc $(VENV)/bin/pytest python/tests

# A current torch and an S3 server come from conda-forge, so this needs micromamba.
test-frameworks: setup
	cargo build --locked
	@test -d target/frameworks || micromamba create -qy -p $(CURDIR)/target/frameworks -c conda-forge python=3.12 pip pytorch-cpu seaweedfs
	@target/frameworks/bin/pip install --quiet --disable-pip-version-check pytest $(FRAMEWORK_PACKAGES) ./python
	PATH=$(CURDIR)/target/frameworks/bin:$$PATH SMPDC_BIN=$(CURDIR)/target/debug/smpdc \
	  pytest python/frameworks

# The debug binary in a QEMU guest with two NUMA nodes and systemd.
test-guest: build-tests
	$(call install_packages,$(GUEST_PACKAGES))
	@test -d target/guest/debian-* || $(SUDO) apt-get update -q
	python3 -B tests/guest/boot.py "$$(packaging/build-deb target/debug/smpdc target/guest)"

# It compiles the last commit twice more, and makes a bare Debian under target/install, which takes root.
test-install: demo wheel
	$(call install_packages,debootstrap git)
	tests/install/run $(PROFILE) target/wheels/smpdc-*.whl "$$(packaging/build-deb $(PROGRAM) target/install)"

lint: setup-tests
	cargo fmt --all --check
	rustfmt --check --edition 2024 fuzz/examples/*.rs
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy --no-default-features --locked -- -D warnings
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy $(PYTHON_SOURCES)
	$(VENV)/bin/python -B tests/layout.py

evidence: build
	$(call install_packages,$(DISK_PACKAGES))
	target/release/smpdc model check
	target/release/smpdc model check --setup chain
	target/release/smpdc model check --setup transfer
	target/release/smpdc simulate --seeds 10000
	cargo test --locked --test daemon -- --ignored fifty_power_cuts

# Each run goes on from the corpus of the last. An input that fails is left as target/fuzz/TARGET-crash-*.
fuzz: setup
	cp Cargo.lock fuzz/
	RUSTFLAGS='$(FUZZ_FLAGS)' cargo build --examples --manifest-path fuzz/Cargo.toml --target host-tuple --target-dir target/fuzz
	$(FUZZ_BINARIES)/samples target/fuzz/corpus
	for target in $(FUZZ_TARGETS); do \
	  $(FUZZ_BINARIES)/$$target target/fuzz/corpus/$$target -max_total_time=$(FUZZ_SECONDS) -max_len=16384 \
	    -artifact_prefix=target/fuzz/$$target- || exit; \
	done

bench: build peers
	target/release/smpdc bench --out target/report $(BENCH)

bench-footprint: build
	python3 -B benches/footprint.py target/release/smpdc

bench-python: build setup-peer setup-tests
	@$(VENV)/bin/pip install --quiet --disable-pip-version-check 'redis[hiredis]' dbos langgraph-checkpoint-sqlite
	SMPDC_BIN=target/release/smpdc $(VENV)/bin/python python/benchmarks/bench.py --dir target

bench-slow-disk: build
	$(call install_packages,$(DISK_PACKAGES))
	$(SUDO) python3 -B tests/powercut/slow_bench.py target/release/smpdc chain

setup:
	$(call install_packages,$(BUILD_PACKAGES))
	@printf '%s\n' $(RUST) "$$(rustc --version 2>/dev/null | cut -d' ' -f2)" | sort --check=quiet --version-sort || { \
	  command -v rustup >/dev/null || curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --default-toolchain none; \
	  rustup toolchain install $(RUST) --profile default && rustup override set $(RUST); }

# SQLite is built in.
peers: setup-peer setup-etcd setup-postgres

# Debian's redis-server package is this link and a system service, which nobody asked for.
setup-peer:
ifeq ($(shell command -v valkey-server || command -v redis-server),)
	$(call install_packages,redis-tools)
	@mkdir -p target/peers && ln -sf /usr/bin/redis-check-rdb target/peers/redis-server
endif

# Unpacked, since installing Debian's etcd-server would start a system service.
setup-etcd:
ifeq ($(shell command -v etcd || ls target/peers/etcd 2>/dev/null),)
	@rm -rf target/etcd && mkdir -p target/etcd target/peers
	cd target/etcd && { apt-get download -q etcd-server || { $(SUDO) apt-get update -q && apt-get download -q etcd-server; }; }
	dpkg -x target/etcd/etcd-server_*.deb target/etcd && mv target/etcd/usr/bin/etcd target/peers/ && rm -r target/etcd
endif

# Installing it would start a system service. Its programs find their files wherever the tree is.
setup-postgres:
ifeq ($(shell command -v initdb || ls /usr/lib/postgresql/*/bin/initdb target/peers/initdb 2>/dev/null),)
	$(call install_packages,postgresql-client libicu-dev libxml2-dev)
	@rm -rf target/postgres && mkdir -p target/postgres target/peers
	cd target/postgres && version=$$(ls /usr/lib/postgresql | sort -n | tail -1) && \
	  apt-get download -q postgresql-$$version postgresql-client-$$version && for it in *.deb; do dpkg -x $$it .; done && \
	  ln -sf $$PWD/usr/lib/postgresql/$$version/bin/initdb ../peers/
endif

# Debian's Python, for Debian's torch: PyPI's brings gigabytes of CUDA libraries.
setup-tests: setup
	$(call install_packages,$(TEST_PACKAGES))
	@grep -qs 'site-packages = true' $(VENV)/pyvenv.cfg || /usr/bin/python3 -m venv --clear --system-site-packages $(VENV)
	@$(VENV)/bin/pip install --quiet --disable-pip-version-check $(PYTHON_TOOLS) ./python
