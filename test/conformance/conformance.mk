# Kubernetes' own networking specs. The suite and the policy engines are Go modules of their own.

FOCUS ?= conformance
PROXY ?= sluice
LANE ?= auto
NETWORKS ?= $(if $(filter all,$(FOCUS)),routed$(comma)bridged,routed)
FAMILIES ?= $(if $(filter all,$(FOCUS)),IPv4$(comma)IPv6,IPv4)
ENGINE ?= $(if $(filter policy,$(FOCUS)),kube-router)

comma := ,
engines := kube-router kube-network-policies
conformance_tools := $(CURDIR)/.tools/conformance
# Nothing here is ever debugged, and the debugging information takes a quarter of the time to build.
lean_build := -gcflags=all=-dwarf=false -ldflags='-s -w'

.PHONY: conformance conformance-tools $(engines)

$(engines): export CGO_ENABLED = 0
$(engines):
	go -C test/conformance/engines/$@ build -ldflags='-s -w' -o $(CURDIR)/.tools/bin/$@ tool

conformance-tools: export CGO_ENABLED = 0
conformance-tools: kube-router
	mkdir -p $(conformance_tools)
	go -C test/conformance/suite test -c -vet=off $(lean_build) -o $(conformance_tools)/suite.test .
	go -C test/conformance/suite build $(lean_build) -o $(conformance_tools)/ tool
	install -m 644 $$(go -C test/conformance/suite list -m -f '{{.Dir}}' k8s.io/kubernetes)/test/images/agnhost/porter/localhost.* $(conformance_tools)

conformance: cluster-tools conformance-tools ## Run Kubernetes' own networking specs on three kubelets; see FOCUS and PROXY (as root)
	go test -v -count=1 -timeout 0 -tags conformance ./test/conformance -focus '$(FOCUS)' -proxy $(PROXY) -lane $(LANE) \
		-networks $(NETWORKS) -families $(FAMILIES) -engine '$(ENGINE)'
