#!/usr/bin/env bash
# Runs every fuzzer, one after another, and shares SECONDS among them.
set -euo pipefail
seconds=${1:?usage: fuzz.sh SECONDS}
mapfile -t fuzzers < <(grep -rHo --include='*_test.go' '^func Fuzz\w*' internal pkg userspace)
share=$((seconds / ${#fuzzers[@]} > 0 ? seconds / ${#fuzzers[@]} : 1))
status=0
for fuzzer in "${fuzzers[@]}"; do
	echo "${fuzzer#*:func } for $share s"
	go test "./$(dirname "${fuzzer%:*}")" -run '^$' -fuzz "^${fuzzer#*:func }\$" -fuzztime "${share}s" -fuzzminimizetime 2s | tail -n 20 || status=1
done
exit $status
