PYTHON ?= python3
BIN := .venv/bin
PRODUCT := .venv/product
INSTALLED := .venv/installed
LIBRARY := daemon/rdmad/librdmad-run.so
TRACER := daemon/rdmad/trace.bpf.o
PRELOAD := $(wildcard native/preload/*/*.[ch])
C_FILES := $(PRELOAD) $(wildcard tests/*/*.[ch] benchmarks/*/*.c examples/*.c deploy/slurm/*.c)

.PHONY: run install dist deb rpm image lock check test test-host test-kernel test-slow test-old-kernel test-tracing test-rdma-core test-stacks test-deploy test-adapter soak churn flood bench lint native guest-programs host-programs instant-adapter

run: $(PRODUCT)
	@printf '%s\n' '' 'Starting rdmad with simulated devices. In another terminal, try:' '' \
	  '  . $(BIN)/activate' \
	  '  rdmactl sim refuse sim0 --cause peer_unreachable' \
	  '  rdmactl doctor --job slurm:106' '' \
	  'The tour goes on in docs/first-steps.md. The status page is at http://127.0.0.1:9474/' ''
	@$(BIN)/rdmad --simulate

# Not the python3 on PATH, which may lie in a home folder that the service cannot see.
install: PYTHON = /usr/bin/python3
install:
	@PYTHON='$(PYTHON)' PREFIX='$(PREFIX)' DESTDIR='$(DESTDIR)' tools/install

dist: $(INSTALLED)
	$(BIN)/python -m build

deb rpm:
	@deploy/packages/build $@

image: deb
	deploy/container/build "$$(ls -t dist/rdmad_*.deb | head -n 1)"

# For every Python and architecture at once. It keeps the versions that still fit, unless UPGRADE=1.
lock: $(INSTALLED)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate \
	  $(if $(UPGRADE),--upgrade) --output-file deploy/requirements.lock pyproject.toml
	$(if $(UPGRADE),deploy/packages/lock)

test: $(INSTALLED)
	@$(MAKE) --no-print-directory --keep-going test-host test-kernel

# The tests start hundreds of programs, and each would compile the package anew where Python may write no bytecode.
test-host: $(INSTALLED)
	@$(BIN)/python -m compileall -q daemon tests
	$(BIN)/pytest --numprocesses 6 --dist worksteal $(TESTS)

NEED_BROWSER_OR_PACKAGE := $(addprefix tests/,server/test_status_page.py test_packaging.py released)

check: $(INSTALLED)
	@$(MAKE) --no-print-directory --jobs 2 --output-sync=target --keep-going lint test-host \
	  TESTS='$(addprefix --ignore=,$(NEED_BROWSER_OR_PACKAGE))'

test-kernel: $(INSTALLED)
	@tools/test-kernel

test-slow: $(INSTALLED)
	tools/test-kernel tests/systemd -m slow
	tools/test-kernel tests/two_hosts -m slow

test-old-kernel: $(INSTALLED)
	VM_KERNEL=linux-image-amd64 tools/test-kernel tests/cgroup_v1

# Tracing on Linux 5.10, 6.1 and 7.2. Debian's unstable suite has the last.
test-tracing: $(INSTALLED)
	for suite in bullseye '' sid; do \
	  VM_KERNEL=linux-image-amd64 VM_SUITE=$$suite tools/test-kernel tests/systemd/test_refusals.py -k 'not slurm' || exit; \
	done

test-rdma-core: $(INSTALLED)
	tools/test-kernel tests/rdma_core

test-stacks: $(INSTALLED)
	tools/fetch-stacks
	tools/test-kernel tests/stacks

test-deploy: $(INSTALLED)
	tools/test-deploy

# The kernel tests that change nothing on the host, on an adapter of your own.
test-adapter: $(INSTALLED)
	$(BIN)/pytest --device '$(DEVICE)' --address '$(ADDRESS)'

soak: $(INSTALLED)
	$(BIN)/python -m tests.simulation.world $(or $(STEPS),10000000) $(SEED)

churn: $(INSTALLED)
	$(BIN)/python -m tests.simulation.churn $(or $(MINUTES),30)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks starts grants beside_reads scale scrape idle checks stories tcp ceiling setups
	tools/bench-guest

flood: $(INSTALLED)
	$(BIN)/python -m benchmarks.history

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	mkdir -p build && $(PYTHON) native/preload/compiler.py build/warnings.so -Werror
	$(PYTHON) native/trace/compiler.py build/warnings.o -Werror
	clang-format --dry-run --Werror $(C_FILES) native/trace/*.[ch]
	clang-tidy --quiet native/trace/trace.bpf.c -- -target bpfel -std=gnu11 -idirafter /usr/include/$$($(CC) -print-multiarch)
	printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -P 2 -I FILE clang-tidy --quiet FILE -- -std=c11 -D_GNU_SOURCE -Inative/preload

# The install compiles it too, but only once, and forgives warnings.
native: $(LIBRARY) $(TRACER)

$(TRACER): $(wildcard native/trace/*.[ch]) native/trace/compiler.py
	$(PYTHON) native/trace/compiler.py $@ -Werror

$(LIBRARY): $(PRELOAD) native/preload/exports.map native/preload/compiler.py
	$(PYTHON) native/preload/compiler.py $@ -g -Werror

$(PRODUCT): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(INSTALLED): pyproject.toml
	@echo 'Installing the tools for development into .venv, which may take a few minutes.'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $(PRODUCT) $@

# The C programs of the tests and benchmarks. The guest would be slow to compile them.
TEST_CC = $(CC) -Inative/preload -std=c11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Wno-missing-field-initializers -Werror -pthread -o $@ $(filter %.c,$^)
UNMODIFIED := $(addprefix tests/native/,unmodified.c harm.c twins.c cases.c cases.h pair.c pair.h)
# Linked in. The sanitizers call dlvsym before they are ready for ours.
NATIVE := $(filter-out %/lookup.c,$(PRELOAD))

guest-programs: native $(addprefix build/guest/,grant verbs_user unmodified unmodified-address unmodified-thread like_nccl breaks quirks.so)

build/guest:
	mkdir -p $@
build/guest/grant: examples/grant.c | build/guest
	$(CC) -Wall -Wextra -Werror -O2 -o $@ $< -libverbs
build/guest/verbs_user: tests/systemd/verbs_user.c | build/guest
	$(TEST_CC) -libverbs
build/guest/unmodified: $(UNMODIFIED) | build/guest
	$(TEST_CC) -libverbs
build/guest/unmodified-address: $(UNMODIFIED) $(NATIVE) | build/guest
	$(TEST_CC) -fsanitize=address,undefined -fno-sanitize-recover=all -libverbs
build/guest/unmodified-thread: $(UNMODIFIED) $(NATIVE) | build/guest
	$(TEST_CC) -fsanitize=thread -libverbs
build/guest/breaks: $(addprefix tests/native/,breaks.c pair.c pair.h) | build/guest
	$(TEST_CC) -libverbs
build/guest/like_nccl: tests/native/like_nccl.c | build/guest
	$(TEST_CC)
build/guest/quirks.so: tests/native/quirks.c native/preload/exports.map | build/guest
	$(TEST_CC) -shared -fPIC -Wl,-soname,quirks.so,--version-script=native/preload/exports.map

# For the stand-in adapter. A provider is known by its file's name. The copies are as those that wheels bring.
STANDINS := $(addprefix build/standin/,librxe.so libmlx5.so libibverbs-first.so libibverbs-second.so)
host-programs: native $(STANDINS) $(addprefix build/guest/,unmodified unmodified-address unmodified-thread) \
  $(addprefix build/standin/,loads first.so second.so)

build/standin/lib%.so: tests/native/standin.c tests/native/standin.map
	mkdir -p $(@D)
	$(TEST_CC) -shared -fPIC -DSOFTWARE=$(if $(filter rxe,$*),1,0) -Wl,--version-script=tests/native/standin.map \
	  -Wl,-soname,$(if $(filter ibverbs-%,$*),$(@F),libibverbs.so.1)
build/standin/first.so build/standin/second.so: build/standin/%.so: $(UNMODIFIED) build/standin/libibverbs-%.so
	$(TEST_CC) -shared -fPIC $(filter %.so,$^) -Wl,-Bsymbolic,-rpath,'$$ORIGIN'
build/standin/loads: tests/native/loads.c
	mkdir -p $(@D)
	$(TEST_CC) -ldl

instant-adapter: $(LIBRARY) build/instant/posts build/instant/by_hand
build/instant/libibverbs.so.1: benchmarks/instant/verbs.c benchmarks/instant/exports.map
	mkdir -p $(@D)
	$(TEST_CC) -shared -fPIC -Wl,-soname,$(@F),--version-script=benchmarks/instant/exports.map
build/instant/%: benchmarks/instant/%.c build/instant/libibverbs.so.1
	$(TEST_CC) build/instant/libibverbs.so.1 -Wl,-rpath,'$$ORIGIN'

build/fuzz: CC = clang
build/fuzz: tests/native/fuzz.c $(filter-out %/lookup.c,$(wildcard native/preload/observe/*.[ch])) $(wildcard native/preload/elastic/plans.[ch]) | build/guest
	$(TEST_CC) -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
