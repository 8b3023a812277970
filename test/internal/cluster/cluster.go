// Package cluster runs a dual-stack cluster of real kubelets and containerd, which kube-proxy serves at first.
//
//	control plane 192.168.56.10 <--bridge--> nodeN 192.168.56.1N <--veths--> pods 10.244.N.0/24
//
// All of it lives in private namespaces and child cgroups, and has no route out. Call it from a test under lab.Main.
package cluster

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

// Patience bounds every wait. It is long because only a failure waits it out.
const Patience = 3 * time.Minute

// Options shape a cluster. The zero value is one node with routed pods, IPv4 first, and kube-proxy in iptables mode.
type Options struct {
	Nodes     int
	Bridged   bool
	IPv6First bool
	ProxyMode string
	// Images is a command that writes further image archives into the directory that it is given as a last argument.
	Images []string
}

// Cluster is a control plane and its nodes.
type Cluster struct {
	options Options
	// Dir holds the configuration, the logs, and the administrator's Kubeconfig.
	Dir, Kubeconfig string
	Control         *netlab.Namespace
	Nodes           []*Node
}

// Node is a machine with a kubelet.
type Node struct {
	*lab.Host
	// Root is the node's file system, as its kubelet sees it.
	Root  string
	index int
}

// Repository returns the path of a file in the checkout.
func Repository(path string) string {
	_, here, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(here), "../../..", path)
}

func file(name string) string { return Repository("test/internal/cluster/files/" + name) }

// Start returns once the nodes are ready and the cluster's DNS runs. The nodes have the image that `make image` wrote.
func Start(t *testing.T, options Options) *Cluster {
	c := &Cluster{options: options, Dir: t.TempDir()}
	c.Kubeconfig = filepath.Join(c.Dir, "super-admin.conf")
	c.connect(t)
	c.configure(t)
	c.Spawn(t, "control-plane", c.Control, "unshare", "--pid", "--fork", "--kill-child", file("control-plane.sh"), c.Dir)
	images := filepath.Join(c.Dir, "images")
	c.Run(t, file("images.sh"), images)
	if options.Images != nil {
		c.Run(t, append(options.Images, images)...)
	}
	c.Run(t, "cp", Repository("dist/sluice-image.tar"), images)
	lab.Within(t, Patience, "the control plane", func() error {
		_, err := os.Stat(filepath.Join(c.Dir, "ready"))
		return err
	})
	for _, node := range c.Nodes {
		c.startNode(t, node)
	}
	t.Cleanup(func() { c.describeFailure(t) })
	c.Kubectl(t, "wait", "nodes", "--all", "--for=condition=Ready", "--timeout="+Patience.String())
	for _, node := range c.Nodes {
		pid, err := os.ReadFile(filepath.Join(c.Dir, node.Name(), "pid"))
		lab.Must(t, err)
		node.Root = filepath.Join("/proc", strings.TrimSpace(string(pid)), "root")
	}
	c.Kubectl(t, "apply", "--filename="+filepath.Join(c.Dir, "dns.yaml"))
	c.Rollout(t, "--namespace=kube-system", "deployment/coredns")
	return c
}

// inOrder puts the value of the cluster's first family first.
func (c *Cluster) inOrder(ipv4, ipv6 string) []string {
	if c.options.IPv6First {
		return []string{ipv6, ipv4}
	}
	return []string{ipv4, ipv6}
}

// variables are those of the configuration files and the scripts.
func (c *Cluster) variables() map[string]string {
	return map[string]string{
		"DIR":            c.Dir,
		"PROXY_MODE":     cmp.Or(c.options.ProxyMode, "iptables"),
		"API_ADDRESS":    c.inOrder(hostAddresses(0).IPv4.String(), hostAddresses(0).IPv6.String())[0],
		"DNS_ADDRESS":    c.inOrder("10.96.0.10", "fd00:96::a")[0],
		"POD_RANGES":     strings.Join(c.inOrder(lab.PodNetwork.IPv4.String(), lab.PodNetwork.IPv6.String()), ","),
		"SERVICE_RANGES": strings.Join(c.inOrder(lab.ServiceNetwork.IPv4.String(), lab.ServiceNetwork.IPv6.String()), ","),
	}
}

func (c *Cluster) configure(t *testing.T) {
	plugin, err := exec.LookPath("host-local")
	lab.Must(t, err)
	variables := c.variables()
	variables["CNI_PATH"], variables["KUBERNETES_VERSION"] = filepath.Dir(plugin),
		c.Run(t, "kubeadm", "version", "--output=short")
	for _, name := range []string{"kubeadm.yaml", "kubelet.yaml", "containerd.toml", "dns.yaml"} {
		template, err := os.ReadFile(file(name))
		lab.Must(t, err)
		text := os.Expand(string(template), func(variable string) string { return variables[variable] })
		lab.Must(t, os.WriteFile(filepath.Join(c.Dir, name), []byte(text), 0o600))
	}
}

const nodeObject = `{"apiVersion": "v1", "kind": "Node", "spec": {"podCIDRs": [%[3]q, %[4]q]},
	"metadata": {"name": %[1]q, "labels": {"topology.kubernetes.io/zone": "zone-%[2]d"}}}`

func (c *Cluster) startNode(t *testing.T, node *Node) {
	dir, pods := filepath.Join(c.Dir, node.Name()), podRanges(node.index)
	c.Run(t, "kubeadm", "init", "phase", "kubeconfig", "kubelet", "--config="+filepath.Join(c.Dir, "kubeadm.yaml"),
		"--node-name="+node.Name(), "--kubeconfig-dir="+dir)
	ranges, object := c.inOrder(pods.IPv4.String(), pods.IPv6.String()), filepath.Join(dir, "node.json")
	lab.Must(t, os.WriteFile(object, fmt.Appendf(nil, nodeObject, node.Name(), node.index, ranges[0], ranges[1]), 0o600))
	c.Kubectl(t, "create", "--filename="+object)

	command := []string{"env", "NODE_IPS=" + strings.Join(c.inOrder(node.IPv4.String(), node.IPv6.String()), ",")}
	if c.options.Bridged {
		command = append(command, "BRIDGED=true")
	}
	// If the test dies, the script must still get to remove its cgroups.
	command = append(command, "setpriv", "--pdeathsig", "TERM", file("node.sh"), c.Dir, fmt.Sprint(node.index))
	process := c.Spawn(t, node.Name(), node.Namespace, command...)
	t.Cleanup(func() { _ = process.Terminate(Patience) })
}

// InstallSluice moves every node over as docs/install.md says, with these arguments for Helm.
func (c *Cluster) InstallSluice(t *testing.T, helmArgs ...string) {
	const system = "--namespace=kube-system"
	c.Run(t, append([]string{"helm", "install", "sluice", Repository("deploy/chart"), system,
		"--set=minReadySeconds=0"}, helmArgs...)...)
	c.Kubectl(t, system, "patch", "daemonset", "kube-proxy", "--patch-file="+Repository("deploy/kube-proxy-affinity.yaml"))
	c.Run(t, Repository("deploy/switch.sh"), "sluice", "--all")
	c.Rollout(t, system, "daemonset/sluice")
}
