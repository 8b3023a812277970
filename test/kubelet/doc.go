// Package kubelet installs, upgrades and removes sluice on a real kubelet and containerd, with the image, chart,
// manifest and scripts that users get. `make test-kubelet` runs it.
//
//	control plane 192.168.56.10 <--veth--> node1 192.168.56.11 <--veths--> pods 10.244.1.0/24
//
// All of it lives in private namespaces and child cgroups, and has no route out.
package kubelet
