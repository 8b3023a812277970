name: make
description: Runs make in a checkout, with the Go of go.mod.
inputs:
  arguments:
    description: The targets and variables.
    required: true
runs:
  using: composite
  steps:
    - uses: actions/setup-go@v6
      with:
        go-version-file: go.mod
        cache-dependency-path: "**/go.sum"
    - shell: bash
      env:
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        git config --global --add safe.directory "$PWD"
        make $ARGUMENTS
