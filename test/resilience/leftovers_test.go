package resilience

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// startWithoutCollector runs a daemon in which no finalizer closes what the code forgot.
func startWithoutCollector(t *testing.T, node *lab.Node, flags ...string) *lab.Process {
	cmd := lab.Command(t, lab.Binary(t), node.SluiceArgs(append(flags, "--handoff=false")...)...)
	cmd.Env = append(cmd.Env, "GOGC=off")
	daemon := node.SpawnCommand(t, cmd)
	daemon.AwaitLog(t, "msg=serving")
	return daemon
}

// holdings counts the sockets, pipes and eBPF objects that a process has opened, by kind.
func holdings(t *testing.T, p *lab.Process) map[string]int {
	descriptors, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.PID()))
	lab.Must(t, err)
	held := map[string]int{}
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(descriptor) // it may have just been closed
		if inherited, _ := os.Readlink("/proc/self/fd/" + filepath.Base(descriptor)); inherited == target &&
			strings.Contains(target, ":[") {
			continue
		}
		if kind, _, _ := strings.Cut(target, ":["); kind == "socket" || kind == "pipe" ||
			strings.HasPrefix(kind, "anon_inode:bpf") {
			held[kind]++
		}
	}
	return held
}

// workingHoldings waits for the watch on links, which starts last. The counts may
// include a socket that a chore has open for a moment.
func (s *site) workingHoldings(t *testing.T, p *lab.Process) map[string]int {
	s.Node1.AddPod(t, "late").Await(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
	return holdings(t, p)
}

func awaitAtMost(t *testing.T, p *lab.Process, most map[string]int) {
	t.Helper()
	lab.Eventually(t, "the daemon to close what it no longer needs", func() error {
		for kind, count := range holdings(t, p) {
			if count > most[kind] {
				return fmt.Errorf("it holds %d of kind %s, want at most %d", count, kind, most[kind])
			}
		}
		return nil
	})
}

// It idles until its successor is ready, and must not be in the way if that one has to start again.
func TestAReplacedDaemonHoldsNothingOfTheNode(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	old := startWithoutCollector(t, s.Node1)
	for _, protocol := range lab.Protocols {
		s.client.Open(t, protocol, s.web.ClusterIP(lab.IPv4))
	}
	next := s.Node1.LaunchSluice(t)
	next.AwaitLog(t, "msg=serving")
	old.AwaitLog(t, "a later daemon serves this node")
	awaitAtMost(t, old, nil)

	next.Kill()
	s.Node1.StartSluice(t, "--bind-address-hard-fail=true")
}

func TestAFailedTakeoverLeavesNothingOpen(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	old := startWithoutCollector(t, s.Node1)
	s.client.Open(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
	before := s.workingHoldings(t, old)
	for range 4 {
		failToTakeOver(t, s.Node1)
	}
	awaitAtMost(t, old, before)
}

// The kernel frees a replaced table only when no one has it open.
func TestASuccessorHoldsNoMoreThanAFirstDaemon(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	first := s.workingHoldings(t, startWithoutCollector(t, s.Node1, "--max-flows=65536"))
	awaitAtMost(t, startWithoutCollector(t, s.Node1, "--max-flows=131072"), first)
}
