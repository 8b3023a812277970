name: nightly
on:
  schedule:
    - cron: 17 2 * * *
  workflow_dispatch:
permissions:
  contents: read
jobs:
  long:
    strategy:
      fail-fast: false
      matrix:
        arguments:
          - conformance FOCUS=all
          - conformance FOCUS=all PROXY=kube-proxy
          - conformance LANE=relay
          - conformance LANE=direct
          - conformance FOCUS=policy
          - test-kubelet
          - test-kernels
          - torture
          - soak
          - test-overload
          - setup fuzz FUZZ_SECONDS=3600
    # The real kubelets need cgroup v1, which GitHub's own runners lack.
    runs-on: ${{ (contains(matrix.arguments, 'conformance') || matrix.arguments == 'test-kubelet') && 'cgroup-v1' || 'ubuntu-24.04' }}
    timeout-minutes: 300
    # The committed eBPF object is checked against Debian 12's compiler and headers.
    container:
      image: buildpack-deps:bookworm
      options: --privileged --cgroupns=host --init --volume /lib/modules:/lib/modules:ro
    steps:
      - uses: actions/checkout@v5
        with:
          # The upgrade tests build the last release.
          fetch-depth: 0
      - uses: ./.github/actions/make
        with:
          arguments: ${{ matrix.arguments }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ strategy.job-index }}
          if-no-files-found: ignore
          path: |
            dist/conformance
            **/testdata/fuzz
