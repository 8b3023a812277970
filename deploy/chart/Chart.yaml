apiVersion: v2
name: sluice
description: A replacement for kube-proxy in Go and eBPF
type: application
version: 0.1.0
