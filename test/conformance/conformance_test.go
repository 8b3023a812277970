//go:build conformance

package conformance

import (
	_ "embed"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/internal/cluster"
	"github.com/sluice-proxy/sluice/test/internal/engine"
	"github.com/sluice-proxy/sluice/test/lab"
)

var (
	focus    = flag.String("focus", "conformance", "the specs to run: conformance, all, policy, or a regular expression")
	proxy    = flag.String("proxy", "sluice", "sluice, or kube-proxy for the control")
	lane     = flag.String("lane", "auto", "sluice's --default-lane")
	networks = flag.String("networks", "routed", "the pod networks to run on, one after another: routed, bridged")
	families = flag.String("families", "IPv4", "the cluster's first family in each run: IPv4, IPv6")
	enforcer = flag.String("engine", "", "the policy engine to run on each node: kube-router; the focus `policy` needs one")
	procs    = flag.Int("procs", 8, "how many specs to run at once")
)

func TestMain(m *testing.M) { lab.Main(m) }

var tools = cluster.Repository(".tools/conformance")

const policySpecs = `\[Feature:NetworkPolicy\]`

var focuses = map[string]string{
	"conformance": `\[sig-network\].*\[Conformance\]`, "all": `\[sig-network\]`, "policy": policySpecs,
}

//go:embed skips.txt
var skipList string

func skips(family string) (patterns []string) {
	for line := range strings.Lines(skipList) {
		pattern, onlyIPv6 := strings.CutPrefix(strings.TrimSpace(line), "IPv6: ")
		if pattern != "" && !strings.HasPrefix(pattern, "#") && (!onlyIPv6 || family == "IPv6") {
			patterns = append(patterns, pattern)
		}
	}
	if *enforcer == "" {
		patterns = append(patterns, policySpecs)
	}
	return patterns
}

func TestConformance(t *testing.T) {
	requireOneOf(t, "proxy", *proxy, "sluice", "kube-proxy")
	requireOneOf(t, "engine", *enforcer, "", "kube-router")
	t.Setenv("KUBE_TEST_REPO_LIST", cluster.Repository("test/conformance/registries.yaml"))
	for network := range strings.SplitSeq(*networks, ",") {
		requireOneOf(t, "networks", network, "routed", "bridged")
		for family := range strings.SplitSeq(*families, ",") {
			requireOneOf(t, "families", family, "IPv4", "IPv6")
			t.Run(network+"-"+family, func(t *testing.T) {
				c := cluster.Start(t, cluster.Options{
					Nodes: 3, Bridged: network == "bridged", IPv6First: family == "IPv6",
					Images: []string{"./images.sh", tools},
				})
				name := *proxy
				if *proxy == "sluice" {
					c.InstallSluice(t, "--set=extraArgs={--default-lane="+*lane+"}")
					name += "-" + *lane
				}
				if *enforcer != "" {
					startKubeRouter(t, c)
				}
				runSpecs(t, c, fmt.Sprintf("%s-%s-%s", name, network, family), skips(family))
			})
		}
	}
}

func requireOneOf(t *testing.T, flag, value string, allowed ...string) {
	if !slices.Contains(allowed, value) {
		t.Fatalf("-%s is %q, not one of %q", flag, value, allowed)
	}
}

func startKubeRouter(t *testing.T, c *cluster.Cluster) {
	for _, node := range c.Nodes {
		c.Spawn(t, "kube-router-"+node.Name(), node.Namespace,
			append([]string{lab.Program(t, "kube-router")}, engine.KubeRouterFlags(c.Kubeconfig, node.Name())...)...)
	}
}

// runSpecs shows Ginkgo's progress, and leaves its JUnit report in dist/conformance/NAME.
func runSpecs(t *testing.T, c *cluster.Cluster, name string, skipped []string) {
	pattern, named := focuses[*focus]
	if !named {
		pattern = *focus
	}
	reports := cluster.Repository("dist/conformance/" + name)
	lab.Must(t, os.RemoveAll(reports))
	cmd := c.Command(t.Context(), filepath.Join(tools, "ginkgo"), fmt.Sprint("--procs=", *procs), "--timeout=3h",
		"--no-color", "--silence-skips", "--fail-on-empty", "--focus="+pattern, "--skip="+strings.Join(skipped, "|"),
		filepath.Join(tools, "suite.test"), "--",
		"--kubeconfig="+c.Kubeconfig, "--provider=skeleton", "--disable-log-dump", "--report-dir="+reports)
	// Ginkgo asks the go command for its own version, which would wait for the network.
	cmd.Env = append(cmd.Env, "GOPROXY=off")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := c.Control.Run(cmd); err != nil {
		t.Errorf("the specs failed, and %s says how: %v", reports, err)
	}
}
