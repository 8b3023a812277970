package transparency

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

// heldPerClient is how many SYNs the relay holds for one client address.
const heldPerClient = 1024

// One pod's connections to a dead endpoint must not keep other pods from the relay.
func TestOneClientWaitsForManyHandshakes(t *testing.T) {
	t.Parallel()
	const connects = 1500
	// With this timeout no SYN is released while the test runs, and without hand-off a relayed flow stays so.
	patient := setting{"relay", []string{"--default-lane=relay", "--dial-timeouts=1m", "--handoff=false"}}
	for _, family := range lab.Families {
		t.Run(string(family), func(t *testing.T) {
			t.Parallel()
			eachSetting(t, []setting{patient}, func(t *testing.T, w *world) {
				eager, dead := w.node.AddPod(t, "eager"), w.Node2.AddPod(t, "dead")
				dead.Silence(t)
				service := w.Service("dead", dead.Endpoint(serverPort))
				w.Apply(t, service)
				w.start(t)

				startConnects(t, eager.Host, service.ClusterIP(family), connects)
				if !control {
					w.node.AwaitMetric(t, connects-heldPerClient, "sluice_flows_total", "lane=direct")
					w.node.AwaitMetric(t, heldPerClient, "sluice_flows_total", "lane=relay")
				}
				conn, _ := w.pod.Open(t, lab.TCP, w.web.ClusterIP(family))
				if !control {
					w.node.AwaitCarrier(t, conn.Source(), "relay", nil)
				}
			})
		})
	}
}

// startConnects sends the SYNs of many connections, and waits for none. Their sockets stay open until t ends.
func startConnects(t *testing.T, from *lab.Host, to netip.AddrPort, count int) {
	t.Helper()
	domain, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())})
	if to.Addr().Is4() {
		domain, address = unix.AF_INET, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	lab.Must(t, from.Do(func() error {
		for range count {
			fd, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				return err
			}
			t.Cleanup(func() { _ = unix.Close(fd) })
			err = unix.Connect(fd, address)
			if !errors.Is(err, unix.EINPROGRESS) {
				return fmt.Errorf("connect to %s gave %w, want it to be in progress", to, err)
			}
		}
		return nil
	}))
}
