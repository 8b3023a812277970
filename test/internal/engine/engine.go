// Package engine says how the tests run a real NetworkPolicy engine.
package engine

import "github.com/sluice-proxy/sluice/test/lab"

// KubeRouterFlags make kube-router enforce policies on a node, and leave routes and Services to others. It enforces
// them only for IPv4: the IPv6 rules of v2.1.0 name IP sets that do not exist, so they never load.
func KubeRouterFlags(kubeconfig, node string) []string {
	return []string{
		"--kubeconfig=" + kubeconfig, "--hostname-override=" + node,
		"--run-firewall=true", "--run-router=false", "--run-service-proxy=false", "--enable-cni=false",
		"--disable-source-dest-check=false", "--service-cluster-ip-range=" + lab.ServiceNetwork.IPv4.String(),
	}
}
