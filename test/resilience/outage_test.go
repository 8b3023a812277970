package resilience

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/test/lab"
)

func awaitHealth(t *testing.T, node *lab.Node, want int) {
	t.Helper()
	for _, route := range []string{"/healthz", "/readyz"} {
		lab.Eventually(t, fmt.Sprint(route, " to answer ", want), func() error {
			if response, err := node.Get(lab.HealthURL + route); response.Status != want {
				return fmt.Errorf("%+v: %w", response, err)
			}
			return nil
		})
	}
}

func TestADaemonThatCannotReclaimItsNodeIsUnhealthyUntilItHas(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	// The daemon has mounts of its own, so that the test can take its sysctls away.
	daemon := s.Node1.Spawn(t, "unshare",
		append([]string{"--mount", "--propagation=slave", lab.Binary(t)}, s.Node1.SluiceArgs()...)...)
	daemon.AwaitLog(t, "msg=serving")
	inDaemon := func(command string) {
		s.Node1.Exec(t, "nsenter",
			append([]string{"--mount", fmt.Sprint("--target=", daemon.PID())}, strings.Fields(command)...)...)
	}
	inDaemon("mount -t tmpfs none /proc/sys/net/ipv4")
	failToTakeOver(t, s.Node1)
	awaitHealth(t, s.Node1, http.StatusServiceUnavailable)
	if status := s.Node1.CLI(t, "status"); status.Code == 0 ||
		!strings.Contains(status.Stdout, "cannot undo all that a failed successor did") {
		t.Errorf("status gives %s", status)
	}

	inDaemon("umount /proc/sys/net/ipv4")
	awaitHealth(t, s.Node1, http.StatusOK)
	// Only a link with hooks reaches a NodePort.
	s.Node1.AddPod(t, "late").Await(t, lab.TCP, s.web.NodePort(s.Node1.IPv4))
}

func TestANodeWhoseTableCannotBeRestoredIsUnhealthyUntilItIs(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.Node1.StartSluice(t)
	// Only its owner may change such a table, and it goes when the owner does.
	squatter := lab.Command(t, "nft", "--interactive")
	input, err := squatter.StdinPipe()
	lab.Must(t, err)
	s.Node1.SpawnCommand(t, squatter)
	_, err = fmt.Fprintln(input, "delete table inet sluice; add table inet sluice { flags owner; }")
	lab.Must(t, err)
	awaitHealth(t, s.Node1, http.StatusServiceUnavailable)

	lab.Must(t, input.Close())
	awaitHealth(t, s.Node1, http.StatusOK)
	s.Outside.Await(t, lab.TCP, s.web.NodePort(s.Node1.IPv4))
}

// A SYN can also miss the table in the instant that a takeover replaces it.
func TestTheNodesSYNThatMissesTheTableIsSentAgainAndNotRefused(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	daemon := s.Node1.StartSluice(t)
	daemon.Freeze(t)
	s.Node1.Nft(t, "delete table inet sluice")
	var connecting errgroup.Group
	for _, family := range lab.Families {
		connecting.Go(func() error {
			_, err := s.Node1.Probe(lab.TCP, s.web.NodePort(s.Node1.IP(family)), lab.Patience)
			return err
		})
	}
	time.Sleep(lab.Brief)
	daemon.Thaw()
	lab.Must(t, connecting.Wait())
}

func TestAHardFailureToBindWaitsForKubeProxyToGo(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.Node1.Nft(t, "table ip kube-proxy { chain services { counter; }; }")
	listener, err := s.Node1.ListenTCP(netip.MustParseAddrPort("0.0.0.0:10256"))
	lab.Must(t, err)
	daemon := s.Node1.LaunchSluice(t, "--bind-address-hard-fail")
	daemon.AwaitLog(t, "standing by")
	daemon.AwaitLog(t, "msg=serving")
	lab.Must(t, listener.Close())
	s.Node1.Nft(t, "delete table ip kube-proxy")
	daemon.AwaitReady(t)
}
