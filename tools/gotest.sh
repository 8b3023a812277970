#!/usr/bin/env bash
# Runs go test, and ends by repeating the failures, which the logs of a lab's programs would bury.
set -euo pipefail
output=$(mktemp)
trap 'rm -f "$output"' EXIT
if ! go test "$@" 2>&1 | tee "$output"; then
	echo "What failed:"
	grep -E '^ *--- FAIL|^ +\w+\.go:[0-9]+: |^(panic: |FAIL\s|WARNING: DATA RACE)' "$output" | grep -v ': end of the log of ' | cut -c -400
	exit 1
fi
