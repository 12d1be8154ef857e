# `make help` lists the targets. Each installs its dependencies, and builds under build/, sdk/, target/.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DELETE_ON_ERROR:
.PHONY: help demo test test-fast corpus bench stored lint build release schema sdk examples lint-docs tools lab debian clean \
	build-packages lab-packages lint-packages test-packages dist dist-plugin dist-sdks installed oldest-cli libvirt-root test-versions test-slow \
	ceph stock test-stock test-stock-smoke

PLUGIN := pulumi-resource-libvirt
CARGO_TARGET_DIR ?= target
VENV := build/venv/bin
SNIPPETS := provider/snippets
NODE_MODULES := build/node/node_modules
CARGO_DENY := build/cargo-deny/0.19.0/bin/cargo-deny
# More processes than two cores, since tests often wait for a guest or a timeout.
PYTEST := $(VENV)/pytest --numprocesses=4 --dist=worksteal
LIBVIRT_ROOT := build/libvirt-11.3/root

# The lab's libvirt: 9.0, which is this machine's own, or 11.3.
export LAB_LIBVIRT ?= 9.0

# One setting for every Go build, so that they share compiled packages.
export CGO_ENABLED := 0

BUILD_PACKAGES := build-essential pkg-config libvirt-dev
LAB_PACKAGES := libvirt-daemon-system libvirt-clients qemu-system-x86 qemu-utils dnsmasq-base \
	iptables iproute2 netcat-openbsd procps cpio kmod dosfstools mtools syslinux
TEST_PACKAGES := qemu-block-extra qemu-system-arm qemu-efi-aarch64 ovmf swtpm swtpm-tools \
	$(addprefix libvirt-daemon-driver-storage-,iscsi-direct rbd zfs) tgt parted e2fsprogs \
	openssh-client openssh-server openssl sasl2-bin libsasl2-modules \
	bind9-dnsutils genisoimage mmdebstrap fdisk

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 15

demo: lab build tools build/sdk-python.done ## Boot a guest with `pulumi up` on an isolated hypervisor
	@cd tests && ../scripts/as-root ../$(VENV)/python -m lab.demo

# The SDK tests run as the caller, so that root leaves nothing in the caller's Go and mypy caches.
test: test-packages lab libvirt-root debian build tools sdk examples ## Run all tests but the slow ones
	cargo test --workspace --locked
	$(PYTEST) tests/packaging/test_sdks.py
	scripts/as-root $(PYTEST) --ignore=tests/packaging/test_sdks.py -m 'not slow'

test-fast: build build/venv.done ## Run the tests that need no root and no daemon
	cargo test --workspace --locked
	$(VENV)/pytest tests/fast

test-slow: test-packages lab libvirt-root ceph debian build tools oldest-cli sdk examples installed ## Run the tests that take too long for CI
	scripts/as-root $(PYTEST) -m slow

test-versions: test-packages lab libvirt-root build tools ## Run the tests that depend on libvirt's version
	scripts/as-root $(PYTEST) -m 'version_dependent and not slow'

CORPUS ?= ../shared/corpus

corpus: test-packages lab build tools ## Import, preview and edit every definition in the directory CORPUS
	@cd tests && ../scripts/as-root ../$(VENV)/python -m lab.corpus $(abspath $(CORPUS))

stored: lab build tools ## Record this version's state as fixtures in tests/stored
	@cd tests && ../scripts/as-root ../$(VENV)/python -m stored.record

SUITE ?= main
bench_path = $(if $2,--$1 $(abspath $2))

bench: test-packages lab build-packages tools $(if $(filter wide,$(SUITE)),sdk) ## Time the plugin: see docs/speed.md
	@scripts/install-packages bzip2 xz-utils zstd
	cargo build --locked -p $(PLUGIN) --release --bins --example idle
	@cd tests && ../scripts/as-root ../$(VENV)/python -m bench --suite $(SUITE) \
		$(call bench_path,plugin,$(CARGO_TARGET_DIR)/release/$(PLUGIN)) \
		$(call bench_path,idle,$(CARGO_TARGET_DIR)/release/examples/idle) \
		$(call bench_path,pl,$(PL)) $(call bench_path,tofu,$(TOFU)) \
		$(call bench_path,tf8,$(TF8)) $(call bench_path,tf9,$(TF9)) \
		--rows $(ROWS) --contenders $(CONTENDERS) $(REPEATS:%=--repeats %) $(PEER_TIME_LIMIT:%=--peer-time-limit %)

SHELL_SCRIPTS = $(shell grep -rlE '^.!/bin/(ba)?sh' .ci scripts tests)

lint: lint-packages build sdk lint-docs build/bin/actionlint $(CARGO_DENY) ## Check format, lints, types, licences and schema.json
	build/bin/$(PLUGIN) schema | diff -u schema.json - || { echo 'Run `make schema`.' >&2; exit 1; }
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	gofmt -d sdk-gen tools/zxcvbn | diff /dev/null -
	go -C sdk-gen vet ./...
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	$(NODE_MODULES)/.bin/tsc --noEmit --project tools/node
	shellcheck $(SHELL_SCRIPTS)
	build/bin/actionlint .github/workflows/*.yml
	$(CARGO_DENY) --locked check licenses

lint-packages:
	@scripts/install-packages shellcheck

build/bin/actionlint: tools/actionlint/go.mod tools/actionlint/go.sum
	go -C tools/actionlint build -o ../../$(@D)/ tool
	@touch $@

build/cargo-deny/%/bin/cargo-deny:
	scripts/get-cargo-deny $* build/cargo-deny/$*

clean: ## Remove everything built
	[ ! -d $(LIBVIRT_ROOT) ] || scripts/as-root rm -rf --one-file-system $(dir $(LIBVIRT_ROOT))
	rm -rf build dist sdk target

# The plugin

build: build-packages ## Build the plugin for tests, as build/bin/pulumi-resource-libvirt
	cargo build --locked -p $(PLUGIN)
	@mkdir -p build/bin
	@ln -sfr $(CARGO_TARGET_DIR)/debug/$(PLUGIN) build/bin/

release: build-packages ## Build the optimised plugin, as target/release/pulumi-resource-libvirt
	cargo build --locked -p $(PLUGIN) --release

# schema.json is rewritten only if it changed, since its mtime triggers the SDK builds.
# The examples are converted by the plugin's types, and then built into its descriptions.
schema: build build/bin/doc-gen ## Regenerate schema.json and docs/reference
	build/bin/$(PLUGIN) schema >build/schema.json
	build/bin/doc-gen snippets build/schema.json $(SNIPPETS) build/snippets
	cmp -s {build/snippets,$(SNIPPETS)}/converted.json || { cp {build/snippets,$(SNIPPETS)}/converted.json && \
		$(MAKE) build && build/bin/$(PLUGIN) schema >build/schema.json; }
	scripts/update-repository-urls schema.json build/schema.json
	cmp -s build/schema.json schema.json || cp build/schema.json schema.json
	rm -rf docs/reference
	build/bin/doc-gen reference schema.json docs/reference

build-packages:
	@scripts/install-packages $(BUILD_PACKAGES)

# The SDKs

sdk: build/sdk-nodejs.done build/sdk-python.done build/sdk-go.done ## Generate the SDKs in sdk/

build/bin/sdk-gen: $(wildcard sdk-gen/*)
build/bin/doc-gen: $(wildcard doc-gen/*)
build/bin/sdk-gen build/bin/doc-gen:
	go -C $(@F) build -ldflags '-s -w' -o ../$@ .
	@touch $@

sdk/%.generated: schema.json build/bin/sdk-gen
	rm -rf sdk/$*
	build/bin/sdk-gen schema.json $* sdk/$*
	cp LICENSE sdk/$*/
	@touch $@

# Compiled into bin/, which is the package, as in every Pulumi SDK.
build/sdk-nodejs.done: sdk/nodejs.generated build/node.done
	ln -sfnr $(NODE_MODULES) sdk/nodejs/node_modules
	$(NODE_MODULES)/.bin/tsc --project sdk/nodejs
	cp sdk/nodejs/{package.json,README.md,LICENSE} sdk/nodejs/bin/
	rm -rf $(NODE_MODULES)/pulumi-libvirt-native
	cp -r sdk/nodejs/bin $(NODE_MODULES)/pulumi-libvirt-native
	@touch $@

build/sdk-python.done: sdk/python.generated build/venv.done
	$(VENV)/pip install --quiet --no-index --no-deps --no-build-isolation --force-reinstall sdk/python
	@touch $@

# Pulumi's generator writes no go.mod. The generator's own pins the same Pulumi libraries.
build/sdk-go.done: sdk/go.generated
	cp sdk-gen/go.mod sdk-gen/go.sum sdk/go/
	go -C sdk/go mod edit -module $(GO_MODULE)
	go -C sdk/go mod tidy
	@touch $@

# The release

PROFILE ?= release
DIST ?= dist
VERSION = $(call from_schema,["version"])
GO_MODULE = $(patsubst %/libvirt,%,$(call from_schema,["language"]["go"]["importBasePath"]))
from_schema = $(shell python3 -c 'import json; print(json.load(open("schema.json"))$1)')

dist: ## Pack the plugin, the SDKs and their checksums in dist/
	rm -f $(DIST)/{pulumi[-_]*,SHA256SUMS}
	$(MAKE) dist-plugin dist-sdks
	scripts/write-checksums $(DIST)

dist-plugin: build-packages
	cargo build --locked -p $(PLUGIN) --profile $(PROFILE)
	scripts/pack-plugin $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)/$(PLUGIN) $(DIST)

dist-sdks: sdk
	mkdir -p $(DIST)
	npm pack --loglevel=error --pack-destination $(DIST) ./sdk/nodejs/bin
	$(VENV)/pip wheel --quiet --no-index --no-deps --no-build-isolation --wheel-dir $(DIST) sdk/python
	tar --create --gzip --owner=0 --group=0 --file $(DIST)/pulumi-libvirt-native-go-$(VERSION).tar.gz \
		--directory sdk --transform 's/^go/pulumi-libvirt-native/' go

# With the same settings, Cargo would confuse the crates in its clone with those in this tree.
SEPARATE_BUILD_FLAGS := $(foreach crate,$(PLUGIN) pulumi-provider property-schema property-schema-derive,--config profile.dev.package.$(crate).codegen-units=17)

# What tests/packaging/test_install.py needs from Cargo, Go and pip, which run as the caller and may access their registries.
installed: build/wheels.done
	$(MAKE) dist PROFILE=dev DIST=build/dist
	CARGO_BUILD_BUILD_DIR=$(abspath $(CARGO_TARGET_DIR)) scripts/install-with-cargo build/installed/cargo --debug $(SEPARATE_BUILD_FLAGS)
	rm -rf build/installed/go && cp -r examples/go build/installed/go
	cd build/installed/go && tar --extract --file ../../dist/*-go-*.tar.gz && \
		go mod edit -replace $(GO_MODULE)=./pulumi-libvirt-native && go mod tidy && go build -ldflags '-s -w' -o program .

build/wheels.done: build/venv.done
	rm -rf build/wheels
	$(VENV)/pip download --quiet --disable-pip-version-check --dest build/wheels \
		--constraint tools/python/requirements.txt pulumi pip
	@touch $@

# The examples and the reference

examples: build/bin/example-go

build/bin/example-go: $(wildcard examples/go/*) build/sdk-go.done
	go -C examples/go build -ldflags '-s -w' -o ../../$@ .
	@touch $@

# The TypeScript of the examples and of build/snippets is checked by `lint` itself.
lint-docs: build/bin/doc-gen sdk
	rm -rf build/snippets build/reference
	build/bin/doc-gen snippets schema.json $(SNIPPETS) build/snippets
	build/bin/doc-gen reference schema.json build/reference
	diff -u {$(SNIPPETS),build/snippets}/converted.json && diff -ru {docs,build}/reference || \
		{ echo 'Run `make schema`.' >&2; exit 1; }
	gofmt -d doc-gen examples/go | diff /dev/null -
	cp examples/go/go.{mod,sum} build/snippets/
	for module in doc-gen examples/go build/snippets; do go -C $$module vet ./...; done
	$(VENV)/mypy build/snippets

# Pulumi, and the pinned Python and Node packages

# A Pulumi on PATH brings its own language hosts.
PULUMI_TOOLS := $(if $(shell command -v pulumi),,cli tuned yaml hosts)

tools: $(PULUMI_TOOLS:%=build/pulumi-%.done) build/venv.done ## Get Pulumi and the Python tools

build/pulumi-%.done: tools/%/go.mod tools/%/go.sum scripts/build-pulumi
	scripts/build-pulumi tools/$* build/bin
	@touch $@

# It reuses the packages that the ordinary CLI has compiled.
build/pulumi-tuned.done: build/pulumi-cli.done scripts/build-tuned-pulumi $(wildcard tools/zxcvbn/*)
	scripts/build-tuned-pulumi build/bin/pulumi-tuned
	@touch $@

oldest-cli: build/oldest-cli/pulumi

# Its go.mod has the dependency versions of tools/cli, so that the two builds share compiled packages.
# The CLI finds the YAML host in its own directory.
build/oldest-cli/pulumi: tools/oldest-cli/go.mod tools/oldest-cli/go.sum scripts/build-pulumi | tools
	nice scripts/build-pulumi tools/oldest-cli $(@D)
	ln -sfr "$$(dirname "$$(realpath "$$(command -v pulumi || echo build/bin/pulumi)")")/pulumi-language-yaml" $(@D)/
	@touch $@

build/venv.done: tools/python/requirements.txt
	@python3 -c 'import ensurepip' 2>/dev/null || scripts/install-packages python3-venv
	python3 -m venv --clear build/venv
	$(VENV)/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

build/node.done: tools/node/package.json tools/node/package-lock.json
	mkdir -p build/node
	cp $^ build/node/
	cd build/node && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error
	@touch $@

# The lab

lab: lab-packages build/guest/disk.qcow2 $(if $(filter 11.3,$(LAB_LIBVIRT)),libvirt-root) ## Install libvirt and QEMU, and build the lab's guest
	@mkdir -p build/qemu-capabilities

lab-packages:
	@scripts/install-packages $(LAB_PACKAGES)

test-packages:
	@scripts/install-packages $(LAB_PACKAGES) $(TEST_PACKAGES)

build/guest/disk.qcow2: scripts/build-guest scripts/build-boot-disk tests/lab/cmdline \
		$(shell find tests/lab/rootfs -type f) | lab-packages
	scripts/build-guest $(@D)

libvirt-root: $(LIBVIRT_ROOT).done ## Build the Debian 13 root that LAB_LIBVIRT=11.3 runs

$(LIBVIRT_ROOT).done: scripts/build-libvirt-root | test-packages
	@rm -f $@
	scripts/build-libvirt-root $(LIBVIRT_ROOT)
	@touch $@

debian: build/debian/disk.qcow2 ## Build the lab's Debian guest, which has the real cloud-init

build/debian/root.ext4: scripts/build-debian-root $(shell find tests/lab/debian -type f) | test-packages
	scripts/build-debian-root $@

build/debian/disk.qcow2: build/debian/root.ext4 build/guest/disk.qcow2
	scripts/build-boot-disk $@ build/guest $<

ceph: build/ceph.done

# Installing Ceph would add its services, and LVM, to this machine.
build/ceph.done: scripts/unpack-packages | test-packages
	scripts/unpack-packages build/ceph ceph-mon ceph-osd ceph-base ceph-common
	touch $@

# The stock hypervisor: Debian 13 in a VM, with systemd, AppArmor, LVM, NFS and iSCSI

stock: build/stock/memory

build/stock/root.ext4: scripts/build-stock-image $(LIBVIRT_ROOT).done \
		$(shell find tests/stock/rootfs -type f)
	scripts/build-stock-image $(LIBVIRT_ROOT) $(@D)

build/stock/memory: build/stock/root.ext4 tests/stock/vm.py | test-packages build/venv.done
	cd tests && ../$(VENV)/python -m stock.vm

test-stock: stock lab build tools ## Run the tests on a stock Debian 13 hypervisor in a VM
	$(PYTEST) tests/stock

test-stock-smoke: stock lab build tools ## Run only the smoke test on that hypervisor
	$(VENV)/pytest tests/stock/test_smoke.py
