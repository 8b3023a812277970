version: "2"
run:
  build-tags: [kubelet, qemu, conformance]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - exhaustive
    - gocyclo
    - lll
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
  settings:
    # Imports go one way: app may use ops, and both may use cluster and kernel.
    depguard:
      rules:
        cluster:
          files: ["**/pkg/internal/cluster/**"]
          deny:
            - pkg: github.com/sluice-proxy/sluice/pkg/internal/app
            - pkg: github.com/sluice-proxy/sluice/pkg/internal/ops
            - pkg: github.com/sluice-proxy/sluice/pkg/internal/kernel
        kernel:
          files: ["**/pkg/internal/kernel/**"]
          deny:
            - pkg: github.com/sluice-proxy/sluice/pkg/internal/app
            - pkg: github.com/sluice-proxy/sluice/pkg/internal/ops
            - pkg: github.com/sluice-proxy/sluice/pkg/internal/cluster
        ops:
          files: ["**/pkg/internal/ops/**"]
          deny:
            - pkg: github.com/sluice-proxy/sluice/pkg/internal/app
    exhaustive:
      default-signifies-exhaustive: true
    # The aim is 120 columns. This leaves room for what cannot be broken well.
    lll:
      line-length: 135
      tab-width: 4
    gocyclo:
      min-complexity: 20
  exclusions:
    presets: [std-error-handling]
    rules:
      # A raw string cannot be broken.
      - {linters: [lll], source: "`"}
formatters:
  enable: [gofmt]
