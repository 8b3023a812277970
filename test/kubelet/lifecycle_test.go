//go:build kubelet

package kubelet

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/internal/cluster"
	"github.com/sluice-proxy/sluice/test/lab"
)

const (
	deploy = "../../deploy/"
	system = "--namespace=kube-system"
	ours   = "--selector=app.kubernetes.io/name=sluice"
)

// TestLifecycle follows docs/install.md. Each step starts from what the last one left.
func TestLifecycle(t *testing.T) {
	c := startSite(t)
	before := c.inventory(t)
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"install the chart", c.install},
		{"move from kube-proxy", c.moveToSluice},
		{"reach Services and DNS", c.reachServices},
		{"use the tools through kubectl exec", c.useTools},
		{"run the benchmark between pods", c.benchmark},
		{"upgrade", c.upgrade},
		{"stall on a broken image", c.stall},
		{"move back to kube-proxy", c.moveToKubeProxy},
		{"uninstall", func(t *testing.T) { c.uninstall(t, "kube-system", before) }},
		{"install as the Vagrant lab does", c.installLab},
		{"remove both proxies", c.removeBothProxies},
		{"install with no kube-proxy", c.installAlone},
		{"uninstall with no kube-proxy", func(t *testing.T) {
			c.Run(t, "env", "SLUICE_NAMESPACE=default", deploy+"switch.sh", "none", "--all")
			c.uninstall(t, "default", before)
		}},
	} {
		if !t.Run(step.name, step.run) {
			return
		}
	}
}

func (c *site) benchmark(t *testing.T) {
	t.Log(c.Run(t, "sh", "-c",
		`../../bin/bench -kubeconfig "$KUBECONFIG" -image localhost/bench:lab -rounds 1 -seconds 1 -output `+t.TempDir()))
}

func (c *site) install(t *testing.T) {
	c.Run(t, "helm", "install", "sluice", deploy+"chart", system, "--set=minReadySeconds=2")
	if _, err := c.Try(deploy+"switch.sh", "sluice", "node1"); err == nil ||
		!strings.Contains(err.Error(), "kube-proxy-affinity.yaml") {
		t.Fatalf("a move with kube-proxy unpatched gave %v, want a refusal that names the patch", err)
	}
	c.Kubectl(t, system, "patch", "daemonset", "kube-proxy", "--patch-file="+deploy+"kube-proxy-affinity.yaml")
	c.Rollout(t, system, "daemonset/kube-proxy")
	if !c.hasKubeProxyRules(t) {
		t.Error("kube-proxy has no rules before the move")
	}
}

func (c *site) moveToSluice(t *testing.T) {
	c.holdFlows(t, lab.TCP)
	c.openConnections(t)
	c.Run(t, deploy+"switch.sh", "sluice", "node1")
	c.Rollout(t, system, "daemonset/sluice")
	if c.hasKubeProxyRules(t) {
		t.Error("kube-proxy's rules are still there")
	}
}

func (c *site) reachServices(t *testing.T) {
	relayed := c.metrics(t).Sum("sluice_flows_total", "lane=relay")
	for _, frontend := range frontends {
		for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP} {
			source := c.client.Ask(t, protocol, frontend).Source.Addr()
			if source != c.client.IPv4 && source != c.client.IPv6 {
				t.Errorf("%s to %s arrived from %s, want the pod's own address", protocol, frontend, source)
			}
		}
	}
	// nslookup adds no suffix to a name that ends in a dot.
	if answer := c.Kubectl(t, "exec", "load", "--", "nslookup", "-type=a", "echo."); !strings.Contains(answer,
		"10.96.0.20") {
		t.Errorf("the short name gave %q, want the Service's address", answer)
	}

	metrics := c.metrics(t)
	if got := metrics.Sum("sluice_flows_total", "lane=relay") - relayed; got < 5 {
		t.Errorf("%v flows were relayed, want 5 or more", got)
	}
	if metrics.Sum("sluice_dns_walks_total", "kind=retry", "result=found") == 0 {
		t.Error("no DNS retry was counted")
	}
	if got := metrics.Series("sluice_missing_grants"); len(got) == 0 || metrics.Sum("sluice_missing_grants") != 0 {
		t.Errorf("got %q, want the chart's role to lack nothing", got)
	}
}

func (c *site) useTools(t *testing.T) {
	c.client.Open(t, lab.TCP, frontends[0])
	for command, want := range map[string]string{
		"status":                "eth0",
		"services default/echo": "10.96.0.20",
		"flows":                 c.client.IPv4.String(),
		"explain 10.96.0.20:7":  "default/echo",
		"doctor":                "bpf",
	} {
		output := c.Kubectl(t,
			append([]string{system, "exec", "daemonset/sluice", "--", "sluice"}, strings.Fields(command)...)...)
		t.Logf("sluice %s\n%s", command, output)
		if !strings.Contains(output, want) {
			t.Errorf("sluice %s does not mention %q", command, want)
		}
	}
}

func (c *site) upgrade(t *testing.T) {
	c.holdFlows(t, lab.TCP)
	c.holdFlows(t, lab.UDP)
	c.openConnections(t)
	// With hand-off off, the flows opened after the first round can survive only by being passed from pod to pod.
	for _, flag := range []string{"--handoff=false", "--handoff-after=1h", "--handoff=true"} {
		old := c.solePod(t)
		c.Run(t, "helm", "upgrade", "sluice", deploy+"chart", system, "--reuse-values", "--set=extraArgs={"+flag+"}")
		c.Rollout(t, system, "daemonset/sluice")
		if c.solePod(t) == old {
			t.Fatalf("%s was not replaced", old)
		}
		if got := c.metrics(t).Series("sluice_takeovers_total"); c.metrics(t).Sum("sluice_takeovers_total") != 1 {
			t.Errorf("the new pod counts %q, want one takeover", got)
		}
		if flag == "--handoff=false" {
			c.holdFlows(t, lab.TCP)
			c.holdFlows(t, lab.UDP)
		}
	}
}

// solePod waits until sluice has one pod, and returns its name. The pod must never have restarted.
func (c *site) solePod(t *testing.T) string {
	t.Helper()
	var pods []string
	lab.Within(t, cluster.Patience, "sluice to have one pod", func() error {
		pods = strings.Fields(c.Kubectl(t, system, "get", "pods", ours, "--output=name"))
		if len(pods) != 1 {
			return fmt.Errorf("it has %q", pods)
		}
		return nil
	})
	if restarts := c.Kubectl(t, system, "get", pods[0], "--output=jsonpath={..restartCount}"); restarts != "0" {
		t.Errorf("%s restarted %s times", pods[0], restarts)
	}
	return pods[0]
}

func (c *site) stall(t *testing.T) {
	c.holdFlows(t, lab.TCP)
	c.openConnections(t)
	old := c.solePod(t)
	c.Run(t, "helm", "upgrade", "sluice", deploy+"chart", system, "--reuse-values", "--set=image.tag=broken")
	lab.Within(t, cluster.Patience, "the broken pod to restart", func() error {
		if restarts := c.Kubectl(t, system, "get", "pods", ours,
			"--output=jsonpath={..restartCount}"); strings.Trim(restarts, "0 ") == "" {
			return fmt.Errorf("the pods have restarted %s times", restarts)
		}
		return nil
	})
	if _, err := c.Try("kubectl", system, "rollout", "status", "daemonset/sluice", "--timeout=3s"); err == nil {
		t.Error("the rollout of a broken image finished")
	}

	c.Run(t, "helm", "rollback", "sluice", system)
	c.Rollout(t, system, "daemonset/sluice")
	if pod := c.solePod(t); pod != old {
		t.Errorf("%s serves the node, want %s still", pod, old)
	}
}

func (c *site) moveToKubeProxy(t *testing.T) {
	c.openConnections(t)
	c.Run(t, deploy+"switch.sh", "kube-proxy", "node1")
	if !c.hasKubeProxyRules(t) {
		t.Error("kube-proxy has no rules")
	}
}

func (c *site) uninstall(t *testing.T, namespace string, before []string) {
	c.Run(t, "helm", "uninstall", "sluice", "--namespace="+namespace, "--wait")
	objects := c.Kubectl(t, "get", "pods,daemonsets,serviceaccounts,clusterroles,clusterrolebindings,secrets",
		"--all-namespaces", "--output=name")
	for object := range strings.Lines(objects) {
		if strings.Contains(object, "sluice") || strings.Contains(object, "cleanup") {
			t.Errorf("the cluster still has %s", object)
		}
	}
	c.requireInventory(t, before)
}

func (c *site) installLab(t *testing.T) {
	for range 2 { // Vagrant may provision a machine again
		c.Run(t, deploy+"vagrant/install.sh", "node1")
	}
	c.Rollout(t, "deployment/web")
	c.Rollout(t, "deployment/client")
	lab.Within(t, cluster.Patience, "the sample to answer a pod, and on its localhost NodePort", func() error {
		answer, err := c.Try("kubectl", "exec", "deployment/client", "--", "wget", "-qO-", "web/cgi-bin/hello")
		if err != nil {
			return err
		}
		response, err := c.node.Get("http://127.0.0.1:30080/cgi-bin/hello")
		if err == nil && (!strings.Contains(answer, " sees ") || !strings.Contains(response.Body, " sees ")) {
			return fmt.Errorf("it said %q and %q", answer, response.Body)
		}
		return err
	})
	c.Kubectl(t, "delete", "--filename="+deploy+"vagrant/sample.yaml", "--cascade=foreground")
}

func (c *site) removeBothProxies(t *testing.T) {
	c.Kubectl(t, system, "delete", "daemonset/kube-proxy")
	c.Run(t, deploy+"switch.sh", "none", "--all")
	c.Kubectl(t, "delete", "--filename="+deploy+"sluice.yaml")
	c.Kubectl(t, system, "delete", "configmap/kube-proxy")
	c.Kubectl(t, "label", "node", "node1", "sluice/enabled-")
	c.client.AwaitOutcome(t, lab.TCP, frontends[0], lab.Dropped)
}

// installAlone starts sluice where no Service works, the API server's included.
func (c *site) installAlone(t *testing.T) {
	c.Run(t, "helm", "install", "sluice", deploy+"chart", "--values=testdata/alone.yaml")
	c.Rollout(t, "daemonset/sluice")
	c.reachServices(t)
}
