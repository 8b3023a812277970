apiVersion: v2
name: sluice
description: A replacement for kube-proxy in Go and eBPF
type: application
version: 0.2.0
# `make dist` packs the chart with the release's version above, and its image's tag here.
appVersion: dev
