//go:build kubelet

package kubelet

import (
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice-proxy/sluice/test/lab"
)

// inventory lists, line by line, all that a proxy could leave on the node, but for kube-proxy's rules.
func (c *site) inventory(t *testing.T) []string {
	output, err := c.TryIn(c.node.Namespace, "sh", "-ec", `ip -brief link; tc qdisc show
		for family in -4 -6; do ip $family rule; ip $family route show table all; done
		nft list tables | awk '/sluice/'`)
	lab.Must(t, err)
	lines := strings.Split(output, "\n")
	for _, dir := range []string{"sys/fs/bpf", "run/sluice"} {
		_ = filepath.WalkDir(filepath.Join(c.node.Root, dir), func(path string, _ fs.DirEntry, err error) error {
			// The kubelet makes the state directory, and a pod cannot remove its own mount point.
			path = strings.TrimPrefix(path, c.node.Root)
			if err == nil && path != "/"+dir {
				lines = append(lines, path)
			}
			return nil
		})
	}
	return lines
}

func (c *site) requireInventory(t *testing.T, want []string) {
	t.Helper()
	if diff := cmp.Diff(want, c.inventory(t)); diff != "" {
		t.Errorf("the node is not as it was (-before +after):\n%s", diff)
	}
}

var kubeProxyRules = regexp.MustCompile(`KUBE-SERVICES|table ip6? kube-proxy`)

func (c *site) hasKubeProxyRules(t *testing.T) bool {
	rules, err := c.TryIn(c.node.Namespace, "nft", "list", "chains")
	lab.Must(t, err)
	return kubeProxyRules.MatchString(rules)
}

func (c *site) metrics(t *testing.T) lab.Metrics {
	response, err := c.node.Get(lab.MetricsURL + "/metrics")
	lab.Must(t, err)
	return strings.Split(response.Body, "\n")
}
