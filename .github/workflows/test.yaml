name: test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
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
          arguments: test
