SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := build
export PATH := $(PATH):$(CURDIR)/.tools/bin:$(CURDIR)/.tools/runtime

include tools/release/release.mk deploy/deploy.mk test/conformance/conformance.mk

generated := pkg/internal/kernel/datapath/internal/bpf
ebpf := $(wildcard bpf/*.[ch] bpf/*/*.[ch])
scripts := .ci/run tools/setup $(shell find deploy test tools -name '*.sh')
# The core scenarios, which CI runs on Linux 6.1, and with them all that test-kernels runs on each older kernel.
matrix := Matrix/vxlan
core_tests := Refusals|LargeDatagrams|SCTPSockets|HandedOffFlowsOutliveTheDaemon
KERNEL_TESTS ?= $(matrix)|$(core_tests)|NeighbourToBeResolved|Fragments|Tunnel|Uplink|IPsec|FlowOffload|KubeNetworkPolicies
# What the netfilter packages' tests need on those kernels. iptables loads its extensions from the directory.
netfilter_tools := ip nft iptables-legacy iptables-nft ip6tables-legacy ip6tables-nft \
	iptables-legacy-restore iptables-nft-restore ip6tables-legacy-restore ip6tables-nft-restore \
	/usr/lib/x86_64-linux-gnu/xtables /etc/protocols
KERNELS ?= 6.1 6.12
SOAK ?= 20m
FUZZ_SECONDS ?= 600

.PHONY: help build demo setup generate test lint test-unit test-go e2e-binary test-boot test-kernels fuzz cluster-tools test-kubelet torture soak test-overload bench

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

build: ## Build bin/sluice and bin/kubectl-sluice; this needs only Go
	CGO_ENABLED=0 go build -ldflags '$(GO_LDFLAGS)' -o bin/ ./cmd/...

demo: build ## Show sluice at work in private namespaces (as root)
	@bin/sluice demo

setup: ## Install what the tests need
	tools/setup

generate: setup ## Compile bpf/ into the committed object and its Go types
	clang-format-19 -i $(ebpf)
	go generate ./$(generated)

# Setting up waits for the network, and compiling for the CPU, so they go together.
test: ## Install what is needed, and run every check that CI runs (as root)
	$(MAKE) --no-print-directory -j2 setup build
	$(MAKE) --no-print-directory lint test-go test-release test-boot

# Without cgo, the checks reuse what the build has compiled.
lint test-release: export CGO_ENABLED = 0
# A cache that checkouts share reports findings under another checkout's paths, which the exclusions do not match.
lint: export GOLANGCI_LINT_CACHE = $(CURDIR)/.tools/lint-cache
lint: setup ## Check formatting, types and lint rules, and that generated files are current
	@unformatted=$$(gofmt -l cmd internal pkg test tools userspace); [[ -z $$unformatted ]] || { echo "run gofmt on: $$unformatted"; exit 1; }
	clang-format-19 --dry-run -Werror $(ebpf)
	shellcheck --external-sources $(scripts)
	actionlint
	go vet -tags kubelet,qemu,conformance ./...
	golangci-lint run
	cd tools/release && go vet ./... && golangci-lint run
	@before=$$(cat $(generated)/sluice_* | sha256sum); go generate ./$(generated); \
		[[ $$before == $$(cat $(generated)/sluice_* | sha256sum) ]] || { echo "the eBPF object was stale: commit what 'make generate' writes"; exit 1; }
	@deploy/manifest.sh | diff deploy/sluice.yaml - || { echo "deploy/sluice.yaml is stale: run 'make manifest'"; exit 1; }
	promtool test rules deploy/monitoring/alerts_test.yaml

# A package whose tests need root enters namespaces of its own in TestMain.
needs_root = $(sort $(dir $(shell grep -rlE --include='*_test.go' 'lab[.]Main' internal pkg userspace tools)))
# These serve only root.
root_sockets := ./pkg/internal/ops/rootsock ./pkg/internal/ops/admin ./pkg/internal/app/takeover
test-unit: ## Run the tests that need no root, no eBPF and no other program
	go test $(filter-out $(needs_root:%/=./%) ./internal/released ./tools/release $(root_sockets),$(sort $(patsubst %/,./%,$(dir \
		$(shell find internal pkg userspace tools -name '*_test.go')))))
	go test ./pkg/internal/kernel/hostnet -run '^TestWhich' -exec 'env SLUICE_NO_NAMESPACES=1'

fuzz: ## Share FUZZ_SECONDS among all the fuzzers (as root)
	tools/fuzz.sh $(FUZZ_SECONDS)

# The labs are bound by the CPU, so one package runs at a time.
test-go: setup kube-router ## Run the Go tests under the race detector (as root)
	tools/gotest.sh -race ./cmd/... ./internal/... ./pkg/... ./userspace/... ./tools/...
	tools/gotest.sh -race -p 1 -parallel 4 -timeout 15m ./test/...

# $(call scenarios,KERNEL,PATTERN,PROGRAMS) runs those of test/e2e under QEMU, in a machine with those programs too.
scenarios = tools/kernels/boot.sh -k $(1) -t 1800 $(addprefix -f ,bash ip nft tc wg $(CURDIR)/bin/sluice $(3)) \
	-e SLUICE_BINARY=$(CURDIR)/bin/sluice -e SLUICE_LAB_PATIENCE=3m bin/e2e.test -test.v -test.parallel 1 -test.run '$(2)'

e2e-binary:
	CGO_ENABLED=0 go test -c -tags qemu -o bin/e2e.test ./test/e2e

# A machine under emulation uses one CPU, so two run at a time.
test-boot: setup build e2e-binary ## Play the demo on Linux 6.1 and 6.12, and the core scenarios on 6.1, under QEMU
	tools/kernels/fetch.sh 6.1 >/dev/null
	$(call scenarios,6.1,$(matrix)) >bin/matrix.log 2>&1 & matrix=$$!; trap 'wait; tail -n 200 bin/matrix.log' ERR; \
		for kernel in 6.1 6.12; do tools/kernels/boot.sh -k $$kernel bin/sluice demo; done; \
		$(call scenarios,6.1,$(core_tests)); wait $$matrix

test-kernels: setup build e2e-binary kube-network-policies ## Run more scenarios, and the netfilter packages, on Linux 6.1 and 6.12, under QEMU
	for kernel in $(KERNELS); do \
		CGO_ENABLED=0 go test -p 1 ./pkg/internal/kernel/{conntrack,hostcheck,hostnet,nftables} -exec \
			"$(CURDIR)/tools/kernels/boot.sh -k $$kernel -t 600 $(addprefix -f ,$(netfilter_tools))"; \
		$(call scenarios,$$kernel,$(KERNEL_TESTS),etcd kube-apiserver kube-network-policies); \
	done

# The nodes of a test cluster need only this machine's architecture.
cluster-tools: setup
	tools/setup cluster
	test/internal/cluster/files/setup.sh .tools/runtime
	$(MAKE) --no-print-directory image ARCHES=$$(go env GOARCH)

test-kubelet: cluster-tools build ## Install, upgrade and remove the chart on real kubelets and containerd (as root)
	tools/setup bench
	go build -o bin/bench ./tools/bench
	go test -v -count=1 -timeout 30m -tags kubelet ./test/kubelet

torture: setup ## Hand off 100,000 connections on bad links, and one of 5 GiB (as root)
	go test -v -timeout 60m ./test/handoff -run 'Torture|LongStream' -connections 100000 -stream-mib 5120

soak: setup ## Mix traffic, churn, takeovers, freezes and kills for SOAK (as root)
	go test -v -timeout 0 ./test/resilience -run Soak -soak $(SOAK) -held 100000

test-overload: setup ## Run the overload scenarios at full size (as root)
	go test -v -timeout 30m ./test/resilience -full-size

bench: build ## Measure sluice beside kube-proxy and HAProxy; pass flags in BENCH (as root)
	tools/setup bench
	SLUICE_BINARY=$(CURDIR)/bin/sluice go run ./tools/bench $(BENCH)
