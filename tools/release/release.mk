# Release archives and the container image.

IMAGE ?= localhost/sluice:dev
ARCHES ?= amd64 arm64
DIST ?= dist

# Outside a git checkout, set VERSION and COMMIT by hand.
VERSION ?= $(shell git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null || echo devel)
COMMIT ?= $(shell git describe --always --dirty --abbrev=12 --exclude '*' 2>/dev/null || echo unknown)
SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || echo 0)

version_package := github.com/sluice-proxy/sluice/pkg/internal/ops/version
GO_LDFLAGS = -X $(version_package).version=$(VERSION) -X $(version_package).commit=$(COMMIT)

release_binaries := $(ARCHES:%=$(DIST)/linux-%/sluice)
release_archives = $(ARCHES:%=sluice-$(VERSION)-linux-%.tar.gz)
plugin_platforms := linux-amd64 linux-arm64 darwin-amd64 darwin-arm64 windows-amd64
plugin_archives := $(plugin_platforms:%=$(DIST)/kubectl-sluice-$(VERSION)-%.tar.gz)
# Where the archives will be served from, for the krew manifest.
DOWNLOADS ?= https://github.com/sluice-proxy/sluice/releases/download/$(VERSION)
pack = tar --sort=name --owner=0 --group=0 --numeric-owner --mode=go=rX --mtime=@$(SOURCE_DATE_EPOCH) -czf
pack_image = go -C tools/release run . -name '$(IMAGE)' -version '$(VERSION)' -commit '$(COMMIT)' -created $(SOURCE_DATE_EPOCH)

.PHONY: image push dist release test-release $(release_binaries) $(plugin_archives)

$(release_binaries): $(DIST)/linux-%/sluice:
	CGO_ENABLED=0 GOOS=linux GOARCH=$* go build -trimpath -ldflags '-s -w $(GO_LDFLAGS)' -o $@ ./cmd/sluice

$(plugin_archives): $(DIST)/kubectl-sluice-$(VERSION)-%.tar.gz:
	CGO_ENABLED=0 GOOS=$(word 1,$(subst -, ,$*)) GOARCH=$(word 2,$(subst -, ,$*)) \
		go build -trimpath -ldflags '-s -w $(GO_LDFLAGS)' -o $(DIST)/plugin-$*/ ./cmd/kubectl-sluice
	$(pack) $@ -C $(DIST)/plugin-$* .

image: $(release_binaries) ## Build dist/sluice-image.tar, named IMAGE, for ARCHES
	$(pack_image) -output $(abspath $(DIST)/sluice-image.tar $^)

push: $(release_binaries) ## Build the image and push it to IMAGE
	$(pack_image) -push $(abspath $^)

dist: $(release_binaries) $(plugin_archives) ## Build the release archives, the plugin, the chart and their checksums in dist/
	tools/release/stamp.sh '$(IMAGE)' '$(VERSION)' $(DIST)
	for arch in $(ARCHES); do \
		$(pack) $(DIST)/sluice-$(VERSION)-linux-$$arch.tar.gz --transform "s,^,sluice-$(VERSION)-linux-$$arch/,S" \
			--exclude='*.go' --exclude='*.mk' --exclude='*_test.yaml' --exclude=vagrant \
			$(wildcard README.md LICENSE docs) -C $(abspath $(DIST)) deploy -C linux-$$arch sluice || exit; \
	done
	tools/release/krew.sh '$(VERSION)' '$(DOWNLOADS)' $(plugin_archives) >$(DIST)/krew-sluice.yaml
	rm -f $(DIST)/sluice-*.tgz
	helm package $(DIST)/deploy/chart --destination $(DIST)
	cd $(DIST) && sha256sum $(release_archives) $(notdir $(plugin_archives)) krew-sluice.yaml sluice-*.tgz >SHA256SUMS

# The image is signed by its digest, since a tag can be moved.
release: dist ## Make dist and an SBOM, push IMAGE, and sign it and the checksums; needs syft and cosign
	syft scan file:$(firstword $(release_binaries)) --source-name sluice --source-version '$(VERSION)' --output spdx-json=$(DIST)/sbom.spdx.json
	cd $(DIST) && sha256sum sbom.spdx.json >>SHA256SUMS
	cosign sign-blob --yes --bundle $(DIST)/SHA256SUMS.sigstore.json $(DIST)/SHA256SUMS
	image=$$($(pack_image) -push $(abspath $(release_binaries))); \
		cosign sign --yes $$image; \
		cosign attest --yes --type spdxjson --predicate $(DIST)/sbom.spdx.json $$image

test-release: ## Test the image builder, which is a module of its own
	go -C tools/release test ./...
