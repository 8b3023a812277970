//go:build kubelet

package kubelet

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/internal/cluster"
	"github.com/sluice-proxy/sluice/test/lab"
)

// fleet is a cluster of three nodes, with the plugin on PATH.
type fleet struct{ *cluster.Cluster }

// expect runs the plugin through kubectl, and requires an exit status and a match for each pattern.
func (c fleet) expect(t *testing.T, commandLine string, code int, patterns ...string) string {
	t.Helper()
	output := c.Run(t, "sh", "-c", "kubectl sluice "+commandLine+" 2>&1; echo exit $?")
	t.Logf("kubectl sluice %s\n%s", commandLine, output)
	for _, pattern := range append(patterns, fmt.Sprintf("exit %d$", code)) {
		if !regexp.MustCompile(pattern).MatchString(output) {
			t.Errorf("kubectl sluice %s does not match %s", commandLine, pattern)
		}
	}
	return output
}

func TestPlugin(t *testing.T) {
	t.Setenv("PATH", cluster.Repository("bin")+":"+os.Getenv("PATH"))
	c := fleet{cluster.Start(t, cluster.Options{Nodes: 3, ProxyMode: *proxyMode})}
	c.Run(t, "helm", "install", "sluice", deploy+"chart", system,
		"--set=minReadySeconds=0,removeKubeProxyRules=true,metrics.perService=true")
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{
			"check under kube-proxy", func(t *testing.T) {
				c.expect(t, "check", 0, `node3 +host +IPv6( +ok){4} +off( +ok){6}`)
			},
		},
		{"move with labels alone", c.move},
		{"check under sluice", func(t *testing.T) { c.expect(t, "check", 0, `node3 +host +IPv6( +ok){11}`) }},
		{"find a culprit", c.findCulprit},
		{"use the caller's rights", c.useRights},
		{"check a network that loses large packets", c.loseFragments},
		{"leave nothing behind", c.leaveNothing},
	} {
		if !t.Run(step.name, step.run) {
			return
		}
	}
}

func (c fleet) move(t *testing.T) {
	c.Kubectl(t, system, "patch", "daemonset", "kube-proxy", "--patch-file="+deploy+"kube-proxy-affinity.yaml")
	label := func(nodes ...string) {
		c.Kubectl(t, append(append([]string{"label", "nodes"}, nodes...), "sluice/enabled=true")...)
		lab.Within(t, cluster.Patience, "sluice to serve", func() error {
			_, err := c.Try("kubectl", "sluice", "status", "--node="+strings.Join(nodes, ","))
			return err
		})
	}
	label("node1", "node2")
	c.expect(t, "status", 2, `== node1, node2\nHealth: +ok`, "No answer from node3: sluice has no pod here")
	label("node3")
	c.expect(t, "doctor", 0, "^== node1, node2, node3\n")
}

func (c fleet) findCulprit(t *testing.T) {
	c.Kubectl(t, "apply", "--filename=testdata/culprit.yaml")
	c.Kubectl(t, "wait", "pod/good", "pod/bad", "pod/shopper", "--for=condition=Ready",
		"--timeout="+cluster.Patience.String())
	lab.Within(t, cluster.Patience, "a failed dial", func() error {
		if output, err := c.Try("kubectl", "sluice", "flows", "--failed", "--pod=bad"); !strings.Contains(output,
			"refused") {
			return errors.Join(err, errors.New(output))
		}
		return nil
	})
	c.expect(t, "flows --failed --pod bad", 0,
		`node1 .* default/shop .*\(default/shopper\) .*\(default/bad on node3\) +refused +dial-failed`)
	c.expect(t, "flows --service shop", 0, `node1 +default/shop .*\(default/good on node2\)`)
	c.expect(t, "services shop", 0, `(?s)== node2, node3.*== node1.*default/bad on node3.*refused`)
	c.expect(t, "services kube-system/", 0, `== node1, node2, node3\n.*\nkube-system/kube-dns`)
	c.expect(t, "services nothing", 1, "serves no Service")
	c.expect(t, "explain default/shop --from default/shopper", 0, "^== node1\n", "Failing:")
	c.expect(t, "explain shop --from default/shopper", 0, "resolves as shop.default.svc.cluster.local")
	c.expect(t, "top --count 2", 0, `default/shop +[1-9].*default/bad on node3.*refused`)
	followed, _ := c.Try("timeout", "--signal=KILL", "5", "kubectl", "sluice", "flows", "--follow", "--service=shop")
	if !strings.Contains(followed, `"event":"end","node":"node1","service":"default/shop"`) {
		t.Errorf("--follow printed %q", followed)
	}
}

func (c fleet) useRights(t *testing.T) {
	c.expect(t, "status --as reader", 1, "cannot list resource")
	c.Kubectl(t, system, "create", "role", "reader", "--verb=list", "--resource=pods")
	c.Kubectl(t, system, "create", "rolebinding", "reader", "--role=reader", "--user=reader")
	c.expect(t, "status --as reader", 2, "No answer from node1, node2, node3: .*pods/exec")
	c.Kubectl(t, system, "create", "role", "runner", "--verb=get,create", "--resource=pods/exec")
	c.Kubectl(t, system, "create", "rolebinding", "runner", "--role=runner", "--user=reader")
	c.expect(t, "status --as reader", 0, "node1, node2, node3")
}

func (c fleet) loseFragments(t *testing.T) {
	_, err := c.TryIn(c.Nodes[1].Namespace, "nft",
		"table ip lossy { chain in { type filter hook prerouting priority -500; iifname eth0 ip frag-off & 0x3fff != "+
			"0 drop; }; }")
	lab.Must(t, err)
	c.expect(t, "check --timeout 12s", 2, `node1 +pod +IPv4( +ok){4} +-( +ok){5} +FAILED`,
		"node1 pod IPv4 LARGE-UDP: no echo of 12000 bytes")
}

func (c fleet) leaveNothing(t *testing.T) {
	lab.Within(t, cluster.Patience, "the checks' namespaces and the followers to go", func() error {
		if namespaces := c.Kubectl(t, "get", "namespaces"); strings.Contains(namespaces, "sluice-check") {
			return errors.New(namespaces)
		}
		if processes, err := c.Try("pgrep", "-af", "^sluice .*--until-input-ends"); err == nil {
			return errors.New(processes)
		}
		return nil
	})
}
