#!/usr/bin/env bash
# Writes this suite's own images into DIR.
set -euo pipefail
# shellcheck source=test/internal/cluster/files/image.sh
source "$(dirname "$0")/../internal/cluster/files/image.sh"

add_busybox
for program in haproxy wrk iperf3 sockperf; do
	add "$(type -P $program)" /usr/local/bin/$program
done
mkdir -p "$root/tmp"
save localhost/bench:lab '"Cmd": ["sh"]'

add "$(type -P false)" /usr/local/bin/sluice
save localhost/sluice:broken '"Entrypoint": ["sluice"]'
