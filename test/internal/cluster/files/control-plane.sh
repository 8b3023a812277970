#!/usr/bin/env bash
# Runs a control plane with kubeadm's certificates and its kube-proxy add-on. DIR holds kubeadm.yaml, and receives the
# kubeconfig files and logs. Start it as the first process of a PID namespace, so that all of it ends together.
# The environment gives API_ADDRESS and SERVICE_RANGES.
set -euo pipefail

cd "${1:?usage: control-plane.sh DIR}"
kubeadm init phase certs all --config kubeadm.yaml
kubeadm init phase kubeconfig all --config kubeadm.yaml --kubeconfig-dir "$PWD"
export KUBECONFIG=$PWD/super-admin.conf

etcd --data-dir etcd --unsafe-no-fsync >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://localhost:2379 --advertise-address "$API_ADDRESS" --allow-privileged \
	--authorization-mode Node,RBAC --client-ca-file pki/ca.crt \
	--tls-cert-file pki/apiserver.crt --tls-private-key-file pki/apiserver.key \
	--service-cluster-ip-range "$SERVICE_RANGES" --service-account-issuer https://kubernetes.default.svc \
	--service-account-key-file pki/sa.pub --service-account-signing-key-file pki/sa.key \
	--kubelet-client-certificate pki/apiserver-kubelet-client.crt --kubelet-client-key pki/apiserver-kubelet-client.key \
	--kubelet-preferred-address-types InternalIP >kube-apiserver.log 2>&1 &
for _ in {1..240}; do
	! kubectl get --raw /readyz >/dev/null 2>&1 || break
	sleep 0.5
done

kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 --root-ca-file pki/ca.crt \
	--kube-api-qps 200 --kube-api-burst 400 >kube-controller-manager.log 2>&1 &
kube-scheduler --kubeconfig scheduler.conf --leader-elect=false --secure-port 0 >kube-scheduler.log 2>&1 &

# The runtime would have to create /lib/modules on a machine that lacks it.
kubeadm init phase addon kube-proxy --config kubeadm.yaml --kubeconfig "$KUBECONFIG" --print-manifest |
	sed 's|path: /lib/modules|path: /run/modules|' | kubectl apply --filename -
touch ready
wait -n
