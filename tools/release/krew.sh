#!/usr/bin/env bash
# Prints the krew manifest of the kubectl plugin, for archives named …-OS-ARCH.tar.gz that will be served from URL.
set -euo pipefail
version=${1:?usage: krew.sh VERSION URL ARCHIVE...} url=${2:?}
shift 2
# krew takes only a semantic version.
[[ $version == v[0-9]* ]] || version=v0.0.0-$version

cat <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: sluice
spec:
  version: $version
  homepage: https://github.com/sluice-proxy/sluice
  shortDescription: Inspect and test Services across a cluster
  description: |
    Runs sluice's status, doctor, services, flows, explain and top on every node,
    and merges the answers. Its check tests Services under any proxy.
  platforms:
END
for archive; do
	[[ $archive =~ -([a-z]+)-([a-z0-9]+)\.tar\.gz$ ]] || { echo "krew.sh: $archive names no platform" >&2 && exit 1; }
	os=${BASH_REMATCH[1]} arch=${BASH_REMATCH[2]} program=kubectl-sluice
	[[ $os != windows ]] || program+=.exe
	sum=$(sha256sum <"$archive")
	cat <<END
    - selector:
        matchLabels: {os: $os, arch: $arch}
      uri: $url/${archive##*/}
      sha256: ${sum%% *}
      bin: $program
END
done
