#!/usr/bin/env bash
# Prints the plain manifest: the chart with its default values.
set -euo pipefail

echo "# Generated from deploy/chart by \`make manifest\`. Do not edit."
# Releases of Helm differ in the blank lines that they print.
helm template sluice "$(dirname "$0")/chart" --namespace kube-system | grep -v -e '^$' -e '^# Source: '
