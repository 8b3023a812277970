#!/usr/bin/env bash
# Copies deploy/ into DIRECTORY, with a chart and a manifest that install IMAGE.
set -euo pipefail

usage="usage: stamp.sh REPOSITORY:TAG VERSION DIRECTORY"
image=${1:?$usage} version=${2:?$usage} copy=${3:?$usage}/deploy

rm -rf "$copy"
mkdir -p "$3"
cp -RL "$(dirname "$0")/../../deploy" "$copy"
sed -i "s|^  repository: .*|  repository: ${image%:*}|; /^  # The default is the name/d" "$copy/chart/values.yaml"
sed -i "s|^appVersion: .*|appVersion: \"${image##*:}\"|" "$copy/chart/Chart.yaml"
# Helm takes only a semantic version, which a build that is no release lacks.
if [[ $version == v[0-9]* ]]; then
	sed -i "s|^version: .*|version: ${version#v}|" "$copy/chart/Chart.yaml"
fi
"$copy/manifest.sh" >"$copy/sluice.yaml"
