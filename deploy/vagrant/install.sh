#!/usr/bin/env bash
# Installs sluice and the sample workload in a cluster that kubeadm made, and moves the given nodes to sluice.
set -euo pipefail
cd "$(dirname "$0")/.."

kubectl --namespace kube-system patch daemonset kube-proxy --patch-file kube-proxy-affinity.yaml
kubectl apply --filename sluice.yaml
./switch.sh sluice "$@"
kubectl apply --filename vagrant/sample.yaml
