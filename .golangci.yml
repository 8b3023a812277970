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
    gocyclo:
      min-complexity: 20
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
