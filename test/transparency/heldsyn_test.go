package transparency

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

// The relay holds this many SYNs for one client address, and in all. Past either bound, flows go direct.
const (
	heldPerClient = 1024
	heldInAll     = 16384
)

// With this timeout no SYN is released while a test runs, and without hand-off a relayed flow stays so.
var patient = setting{"relay", []string{"--default-lane=relay", "--dial-timeouts=1m", "--handoff=false"}}

// One pod's connections to a dead endpoint must not keep other pods from the relay.
func TestOneClientWaitsForManyHandshakes(t *testing.T) {
	t.Parallel()
	eachSetting(t, []setting{patient}, func(t *testing.T, w *world) {
		dead := addDeadService(t, w)
		eager := &impatientClient{Pod: w.node.AddPod(t, "eager")}
		w.start(t)

		// The pod's two addresses are two clients.
		for i, family := range lab.Families {
			exceedBound(t, w, []*impatientClient{eager}, dead.ClusterIP(family), 1500, (i+1)*heldPerClient)
			expectCarrier(t, w, eager.Host, w.web.ClusterIP(family), "direct")
		}
		for _, family := range lab.Families {
			expectCarrier(t, w, w.pod.Host, w.web.ClusterIP(family), "relay")
		}
	})
}

func TestManyClientsWaitForHandshakes(t *testing.T) {
	t.Parallel()
	eachSetting(t, []setting{patient}, func(t *testing.T, w *world) {
		dead := addDeadService(t, w)
		var clients []*impatientClient
		for i := range 20 {
			clients = append(clients, &impatientClient{Pod: w.node.AddPod(t, fmt.Sprint("eager-", i))})
		}
		w.start(t)

		// No client reaches its own bound.
		exceedBound(t, w, clients, dead.ClusterIP(lab.IPv4), 900, heldInAll)
		expectCarrier(t, w, w.pod.Host, w.web.ClusterIP(lab.IPv4), "direct")
	})
}

func addDeadService(t *testing.T, w *world) *lab.Service {
	t.Helper()
	pod := w.Node2.AddPod(t, "dead")
	pod.Silence(t)
	service := w.Service("dead", pod.Endpoint(serverPort))
	w.Apply(t, service)
	return service
}

// exceedBound sends SYNs from each client, and waits until the relay holds just the wanted number and diverts the rest.
func exceedBound(t *testing.T, w *world, clients []*impatientClient, to netip.AddrPort, each, want int) {
	t.Helper()
	send := func(count int) {
		for _, client := range clients {
			client.sendSYNs(t, to, count)
		}
	}
	if control {
		send(each)
		return
	}
	diverted := func() float64 {
		return w.node.Metrics(t).Sum("sluice_diverted_flows_total", "reason=too-many-held")
	}
	before := diverted()
	send(each)
	// A busy machine needs many seconds to list so many flows.
	lab.Within(t, 2*lab.Patience, fmt.Sprintf("the relay to hold %d SYNs and divert the rest", want), func() error {
		held := len(w.node.Flows(t, "--carrier=relay"))
		excess := diverted() - before
		if held == want && excess > 0 {
			return nil
		}
		// On a busy machine some SYNs are lost, or go direct because the relay is late.
		if held <= want {
			send(100 + (want-held)/len(clients))
		}
		return fmt.Errorf("it holds %d, and has diverted %v", held, excess)
	})
}

// expectCarrier checks that a new connection is served, and by which carrier. It may take several connections, since
// one goes direct whenever a busy machine makes the relay late.
func expectCarrier(t *testing.T, w *world, from *lab.Host, to netip.AddrPort, carrier string) {
	t.Helper()
	lab.Eventually(t, fmt.Sprintf("a connection from %s with the carrier %s", from.Name(), carrier), func() error {
		conn, _ := from.Open(t, lab.TCP, to)
		if control {
			return nil
		}
		flows := w.node.Flows(t, fmt.Sprint("--port=", conn.Source().Port()))
		for _, flow := range flows {
			if flow.Client == conn.Source().String() && flow.Carrier == carrier {
				return nil
			}
		}
		return fmt.Errorf("the table has %+v", flows)
	})
}

// An impatientClient closes each socket as soon as its SYN is out. That sends nothing, so to the node the client still
// waits, and the test needs no descriptor for it.
type impatientClient struct {
	*lab.Pod
	sent int
}

func (c *impatientClient) sendSYNs(t *testing.T, to netip.AddrPort, count int) {
	t.Helper()
	// Each SYN has a port of its own, below those that the kernel hands out.
	const firstPort, ports = 1024, 30000
	lab.Must(t, c.Do(func() error {
		for range count {
			err := sendSYN(c.At(lab.FamilyOf(to.Addr()), firstPort+c.sent%ports), to)
			if err != nil {
				return err
			}
			c.sent++
		}
		return nil
	}))
}

func sendSYN(from, to netip.AddrPort) error {
	domain := unix.AF_INET6
	if to.Addr().Is4() {
		domain = unix.AF_INET
	}
	fd, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	err = unix.Bind(fd, sockaddr(from))
	if err != nil {
		return fmt.Errorf("bind %s: %w", from, err)
	}
	err = unix.Connect(fd, sockaddr(to))
	if !errors.Is(err, unix.EINPROGRESS) {
		return fmt.Errorf("connect to %s gave %w, want it to be in progress", to, err)
	}
	return nil
}

func sockaddr(address netip.AddrPort) unix.Sockaddr {
	if address.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: address.Addr().As4(), Port: int(address.Port())}
	}
	return &unix.SockaddrInet6{Addr: address.Addr().As16(), Port: int(address.Port())}
}
