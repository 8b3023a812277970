package hostcheck

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

func TestMain(m *testing.M) { netlab.Main(m) }

// node is a network namespace that lasts for one test.
type node struct {
	*netlab.Namespace
	t *testing.T
}

func newNode(t *testing.T) node {
	t.Helper()
	ns, err := netlab.New("node")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(ns.Close)
	return node{ns, t}
}

// run runs a command, whose words are separated by spaces, with the given input.
func (n node) run(command, input string) {
	n.t.Helper()
	words := strings.Fields(command)
	var output strings.Builder
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &output, &output
	if err := n.Run(cmd); err != nil {
		n.t.Fatalf("%s: %v\n%s", command, err, &output)
	}
}

// apply runs each step: a command of iptables, or else a script of nft.
func (n node) apply(steps ...string) {
	n.t.Helper()
	for _, step := range steps {
		if strings.HasPrefix(step, "ip") {
			n.run(step, "")
		} else {
			n.run("nft -f -", step+"\n")
		}
	}
}

// inside returns what f finds in the node's namespace.
func inside[T any](n node, f func() (T, error)) (found T) {
	n.t.Helper()
	err := n.Do(func() (err error) {
		found, err = f()
		return err
	})
	if err != nil {
		n.t.Fatal(err)
	}
	return found
}

func expectChains(t *testing.T, what string, chains []Chain, want ...string) {
	t.Helper()
	var got []string
	for _, chain := range chains {
		got = append(got, chain.String())
	}
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}
