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
pack_image = go -C tools/release run . -name '$(IMAGE)' -version '$(VERSION)' -commit '$(COMMIT)' -created $(SOURCE_DATE_EPOCH)

.PHONY: image push dist test-release $(release_binaries)

$(release_binaries): $(DIST)/linux-%/sluice:
	CGO_ENABLED=0 GOOS=linux GOARCH=$* go build -trimpath -ldflags '-s -w $(GO_LDFLAGS)' -o $@ ./cmd/sluice

image: $(release_binaries) ## Build dist/sluice-image.tar, named IMAGE, for ARCHES
	$(pack_image) -output $(abspath $(DIST)/sluice-image.tar $^)

push: $(release_binaries) ## Build the image and push it to IMAGE
	$(pack_image) -push $(abspath $^)

dist: $(release_binaries) ## Build release archives and their checksums in dist/
	for arch in $(ARCHES); do \
		tar -czf $(DIST)/sluice-$(VERSION)-linux-$$arch.tar.gz --transform "s,^,sluice-$(VERSION)-linux-$$arch/," \
			--sort=name --owner=0 --group=0 --numeric-owner --mode=go=rX --mtime=@$(SOURCE_DATE_EPOCH) \
			--exclude='*.go' --exclude='*.mk' --exclude='*_test.yaml' --exclude=vagrant \
			$(wildcard README.md LICENSE docs deploy) -C $(DIST)/linux-$$arch sluice || exit; \
	done
	cd $(DIST) && sha256sum $(release_archives) >SHA256SUMS

test-release: ## Test the image builder, which is a module of its own
	go -C tools/release test ./...
