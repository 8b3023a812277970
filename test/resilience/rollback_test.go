package resilience

import (
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// relabelState makes the node's pinned maps those of a release far in the future.
func relabelState(t *testing.T, node *lab.Node) {
	t.Helper()
	links, err := filepath.Glob(filepath.Join(node.BPFFS, "sluice", "*", "maps", "current"))
	if len(links) != 1 {
		t.Fatalf("the node has the states %v: %v", links, err)
	}
	current, dir := links[0], filepath.Dir(links[0])
	name, err := os.Readlink(current)
	lab.Must(t, err)
	sequence, _, _ := strings.Cut(name, "-")
	later := sequence + "-v999"
	lab.Must(t, os.Rename(filepath.Join(dir, name), filepath.Join(dir, later)))
	lab.Must(t, os.Remove(current))
	lab.Must(t, os.Symlink(later, current))
}

func TestARollbackRebuildsAndReportsWhatItLost(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	daemon := s.Node1.StartSluice(t)
	type flow struct{ Service, Protocol, Client, Frontend string }
	var opened []flow
	for _, family := range lab.Families {
		conn, _ := s.Node1.OpenInKernel(t, s.client.Host, lab.TCP, s.web.ClusterIP(family))
		opened = append(opened, flow{"default/web:tcp", "TCP", conn.LocalAddr().String(), conn.RemoteAddr().String()})
	}
	relabelState(t, s.Node1)
	if result := s.Node1.CLI(t, "flows"); result.Code == 0 || !strings.Contains(result.Stderr, "version 999") {
		t.Errorf("the tools should refuse to read it: %s", result)
	}

	daemon = takeOver(t, daemon)
	daemon.AwaitLog(t, "2 flows could not be carried over from the stored state of format 999")
	if result := s.Node1.CLI(t, "status"); !strings.Contains(result.Stdout, "2 flows were lost") {
		t.Errorf("status: %s", result)
	}
	for _, want := range opened {
		host, _, _ := net.SplitHostPort(want.Client)
		if lost := lab.Inspect[struct{ Flows []flow }](t, s.Node1, "flows", "--lost",
			"--address="+host).Flows; !slices.Equal(lost, []flow{want}) {
			t.Errorf("the lost flows of %s are %v, want %v", host, lost, want)
		}
	}
	for _, protocol := range lab.Protocols {
		s.Node1.OpenInKernel(t, s.client.Host, protocol, s.web.ClusterIP(lab.IPv4))
	}
}

func TestCleanupRemovesALaterReleasesState(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.Node1.StartSluice(t).Stop(t)
	relabelState(t, s.Node1)
	if result := s.Node1.CLI(t, "cleanup"); result.Code != 0 {
		t.Fatal(result)
	}
	if _, err := os.Stat(filepath.Join(s.Node1.BPFFS, "sluice")); !os.IsNotExist(err) {
		t.Errorf("the pins are still there: %v", err)
	}
	s.client.AwaitOutcome(t, lab.TCP, s.web.ClusterIP(lab.IPv4), lab.Dropped)
}
