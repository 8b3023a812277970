#!/usr/bin/env bash
# Moves nodes from one Service proxy to the other, one at a time, and removes what the old proxy left in the kernel.
set -euo pipefail

usage() {
	cat >&2 <<'END'
usage: switch.sh sluice|kube-proxy|none NODE... | --all

  sluice      start sluice, stop kube-proxy and remove its rules
  kube-proxy  stop sluice and, once kube-proxy has written its rules, remove sluice's programs
  none        stop sluice and remove its programs at once; Services stop until another proxy runs

It needs only kubectl, and is safe to run again. SLUICE_NAMESPACE (default kube-system) says where sluice
is installed, and SLUICE_TIMEOUT (default 300) how many seconds each step may take.
END
	exit 2
}

label=sluice/enabled
namespace=${SLUICE_NAMESPACE:-kube-system}
timeout=${SLUICE_TIMEOUT:-300}

fail() {
	echo "switch.sh: $*" >&2
	exit 1
}

# of runs kubectl in the namespace of a proxy.
of() {
	local proxy=$1
	shift
	if [[ $proxy == sluice ]]; then
		kubectl --namespace "$namespace" "$@"
	else
		kubectl --namespace kube-system "$@"
	fi
}

daemonset() { of "$1" get daemonset "$1" --ignore-not-found --output "jsonpath=$2"; }

# pods lists the pods that a proxy's DaemonSet has on a node.
pods() {
	local proxy=$1 node=$2
	of "$proxy" get pods --field-selector "spec.nodeName=$node" \
		--output "jsonpath={range .items[?(@.metadata.generateName=='$proxy-')]}{.metadata.name}{'\n'}{end}"
}

# await runs a check until it passes.
await() {
	local what=$1 deadline=$((SECONDS + timeout))
	shift
	until "$@"; do
		((SECONDS < deadline)) || fail "waited $timeout s for $what"
		sleep 1
	done
}

has_left() {
	local found
	found=$(pods "$@") && [[ -z $found ]]
}

# sluice_says passes when the node's sluice pod gives an answer to its readiness probe that matches a pattern.
sluice_says() {
	local node=$1 pattern=$2 pod answer
	pod=$(pods sluice "$node" | head -n 1) && [[ -n $pod ]] || return
	answer=$(of sluice exec "$pod" -- sluice probe ready --socket=/run/pod/probe 2>&1) && return
	[[ -n $pattern && $answer == *"$pattern"* ]]
}

has_ended() {
	phase=$(of sluice get "$1" --output 'jsonpath={.status.phase}') && [[ $phase == Succeeded || $phase == Failed ]]
}

# run_once runs a command, a JSON list, in a copy of sluice's pod, which has the image and mounts that it needs.
run_once() {
	local node=$1 command=$2 spec pod phase
	spec=$(daemonset sluice '{.spec.template.spec}')
	pod=$(
		echo '{"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "sluice-cleanup-"}, "spec": '"$spec"'}' |
			kubectl patch --local --filename - --output json --patch '{"spec": {
				"nodeName": "'"$node"'", "affinity": null, "restartPolicy": "Never",
				"containers": [{"name": "sluice", "command": '"$command"', "args": null,
					"startupProbe": null, "readinessProbe": null, "livenessProbe": null}]}}' |
			of sluice create --filename - --output name
	)
	# A pod that outlived this script could start later, and clean up under a proxy that is serving again.
	cleaner=(sluice delete "$pod" --ignore-not-found)
	await "$pod to end" has_ended "$pod"
	if [[ $phase == Failed ]]; then
		of sluice logs "$pod" >&2 || true
		fail "$node: the clean-up of sluice failed"
	fi
	of "${cleaner[@]}" >/dev/null
	cleaner=()
}

# relabel sets the label of a node, and keeps the command that undoes this.
relabel() {
	local node=$1 value=$2 before
	before=$(kubectl get node "$node" --output "jsonpath={.metadata.labels.$label}")
	undo=(label node "$node" --overwrite "$label${before:+=}${before:--}")
	kubectl label node "$node" --overwrite "$label=$value" >/dev/null
}

to_sluice() {
	local node=$1
	relabel "$node" true
	# Until sluice can take over, kube-proxy's rules are all that serves the node.
	await "sluice to start on $node" sluice_says "$node" kube-proxy
	if [[ -n $kube_proxy ]]; then
		await "kube-proxy to leave $node" has_left kube-proxy "$node"
	fi
	# From here on sluice may be serving. The old label would stop its daemon, and leave its rules ahead of kube-proxy's.
	undo=() stranded=$node
	of sluice exec "$(pods sluice "$node" | head -n 1)" -- sluice remove-kube-proxy-rules >/dev/null
	await "sluice to serve $node" sluice_says "$node" ''
}

from_sluice() {
	local node=$1 command=$2
	relabel "$node" false
	await "sluice to leave $node" has_left sluice "$node"
	run_once "$node" "$command"
}

# finish gives a node whose move failed back to the proxy that it had, where its label is enough for that.
finish() {
	((${#cleaner[@]} == 0)) || of "${cleaner[@]}" >&2 || true
	((${#undo[@]} == 0)) || { kubectl "${undo[@]}" >/dev/null && echo "switch.sh: ${undo[2]} has its old label again" >&2; }
	[[ -z $stranded ]] || echo "switch.sh: $stranded keeps sluice: run this again, or go back with: switch.sh kube-proxy $stranded" >&2
}

(($# >= 2)) || usage
target=$1
shift
[[ $target =~ ^(sluice|kube-proxy|none)$ ]] || usage
if [[ $* == --all ]]; then
	nodes=$(kubectl get nodes --selector kubernetes.io/os=linux --output 'jsonpath={.items[*].metadata.name}')
else
	nodes=$(kubectl get nodes --output name -- "$@")
fi

sluice=$(daemonset sluice '{.metadata.name}')
[[ -n $sluice ]] || fail "no DaemonSet sluice in the namespace $namespace: install it first, or set SLUICE_NAMESPACE"
kube_proxy=$(daemonset kube-proxy '{.spec.template.spec}')
if [[ $target == sluice && -n $kube_proxy && $kube_proxy != *"$label"* ]]; then
	fail "kube-proxy would stay on the nodes: apply kube-proxy-affinity.yaml first"
elif [[ $target == kube-proxy && -z $kube_proxy ]]; then
	fail "no DaemonSet kube-proxy in the namespace kube-system: install it first"
fi

cleaner=() undo=() stranded=''
trap finish EXIT
for node in ${nodes//node\//}; do
	case $target in
	sluice) to_sluice "$node" ;;
	kube-proxy) from_sluice "$node" '["sluice", "cleanup", "--wait-for-kube-proxy='"$timeout"'s"]' ;;
	none) from_sluice "$node" '["sluice", "cleanup"]' ;;
	esac
	undo=() stranded=''
	echo "$node: $target"
done
