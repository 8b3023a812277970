// Package engine runs real NetworkPolicy engines for the tests, and builds policies for them.
package engine

import (
	"net/url"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/sluice-proxy/sluice/test/lab"
)

// KubeRouterFlags make kube-router enforce policies on a node, and leave routes and Services to others. It enforces
// them only for IPv4: the IPv6 rules of v2.1.0 name IP sets that do not exist, so they never load.
func KubeRouterFlags(kubeconfig, node string) []string {
	return []string{
		"--kubeconfig=" + kubeconfig, "--hostname-override=" + node,
		"--run-firewall=true", "--run-router=false", "--run-service-proxy=false", "--enable-cni=false",
		"--disable-source-dest-check=false", "--service-cluster-ip-range=" + lab.ServiceNetwork.IPv4.String(),
	}
}

// asPod runs its arguments with the files that a pod has, in a /run that no other process sees.
const asPod = `mount -t tmpfs tmpfs /run
	account=/var/run/secrets/kubernetes.io/serviceaccount
	mkdir -p $account
	printf %s "$TOKEN" >$account/token
	cp "$CERTIFICATE" $account/ca.crt
	exec "$@"`

// StartKubeNetworkPolicies runs that engine on a node, on its default settings. It takes no kubeconfig, and finds
// the API server only as a pod does.
func StartKubeNetworkPolicies(t lab.TB, api *lab.APIServer, node *lab.Node) {
	t.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", api.Kubeconfig(lab.AdminUser))
	lab.Must(t, err)
	server, err := url.Parse(api.URL)
	lab.Must(t, err)
	cmd := lab.Command(t, "unshare", "-m", "bash", "-ec", asPod, "as-pod",
		lab.Program(t, "kube-network-policies"), "--hostname-override="+node.Name())
	cmd.Env = append(cmd.Env, "TOKEN="+config.BearerToken, "CERTIFICATE="+api.Certificate(),
		"KUBERNETES_SERVICE_HOST="+server.Hostname(), "KUBERNETES_SERVICE_PORT="+server.Port())
	node.SpawnCommand(t, cmd)
	t.Cleanup(func() {
		// The engine gives up on a verdict that it cannot send within 100 ms. That packet stays in the queue.
		if t.Failed() {
			t.Logf("the queue of %s, where the third figure counts the packets without a verdict:\n%s", node.Name(),
				node.Exec(t, "cat", "/proc/net/netfilter/nfnetlink_queue"))
		}
	})
}
