//go:build kubelet

package kubelet

import (
	"flag"
	"testing"

	"github.com/sluice-proxy/sluice/test/internal/cluster"
	"github.com/sluice-proxy/sluice/test/lab"
)

var proxyMode = flag.String("proxy-mode", "iptables", "the mode of the kube-proxy that sluice replaces")

func TestMain(m *testing.M) { lab.Main(m) }

// site is a cluster of one node, with a client and a server in ordinary pods.
type site struct {
	*cluster.Cluster
	node   *cluster.Node
	client *lab.Host
}

func startSite(t *testing.T) *site {
	c := &site{Cluster: cluster.Start(t, cluster.Options{ProxyMode: *proxyMode, Images: []string{"./images.sh"}})}
	c.node = c.Nodes[0]
	c.Kubectl(t, "apply", "--filename=testdata/workloads.yaml")
	c.Kubectl(t, "wait", "pod/echo", "pod/load", "--for=condition=Ready", "--timeout="+cluster.Patience.String())
	c.client = c.enter(t, "load")
	c.enter(t, "echo").Serve(t, 7007)
	c.awaitServices(t)
	return c
}
