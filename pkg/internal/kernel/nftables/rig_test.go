package nftables

import (
	"bytes"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/internal/netlab/echo"
)

func TestMain(m *testing.M) { netlab.Main(m) }

const (
	// patience bounds a wait for something that should happen, and silence one for something that should not.
	patience = 20 * time.Second
	silence  = 300 * time.Millisecond
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func namespace(t testing.TB, name string) *netlab.Namespace {
	t.Helper()
	ns, err := netlab.New(name)
	must(t, err)
	t.Cleanup(ns.Close)
	return ns
}

func openIn(t testing.TB, ns *netlab.Namespace) (table *Table) {
	t.Helper()
	must(t, ns.Do(func() (err error) {
		table, err = Open(slog.New(slog.DiscardHandler))
		return err
	}))
	t.Cleanup(table.Close)
	return table
}

func run(t testing.TB, ns *netlab.Namespace, input string, command ...string) string {
	t.Helper()
	var output bytes.Buffer
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &output, &output
	if err := ns.Run(cmd); err != nil {
		t.Fatalf("%v: %v\n%s", command, err, &output)
	}
	return output.String()
}

func nft(t testing.TB, ns *netlab.Namespace, script string) string {
	t.Helper()
	return run(t, ns, "", "nft", script)
}

// The networks of the rig. The node is host 1 on each that it has a link to.
const (
	podNet     = 1
	outsideNet = 2
	remoteNet  = 3
	serviceNet = 96
)

// The numbers of the rig's endpoints.
const (
	podEndpoint    = 1
	peerEndpoint   = 2
	remoteEndpoint = 3
)

// rig is a node with two pods on a bridge, a client outside and an endpoint on another node:
//
//	pod (1.2), peer (1.3) -- cni0 [ node ] ext0 -- outside (2.2)
//	                                       far0 -- remote (3.2)
type rig struct {
	*testing.T
	family                           model.Family
	node, pod, peer, outside, remote *netlab.Namespace
	table                            *Table
	// The frontends all start with the pool that holds the remote endpoint.
	clusterIP, balancer, nodePort netip.AddrPort
	pool                          PoolID
}

func eachFamily(t *testing.T, test func(r *rig)) {
	for _, family := range model.Families() {
		t.Run(family.String(), func(t *testing.T) { test(newRig(t, family)) })
	}
}

func (r *rig) addr(network, host byte) netip.Addr {
	if r.family == model.IPv4 {
		return netip.AddrFrom4([4]byte{10, 0, network, host})
	}
	return netip.AddrFrom16([16]byte{0: 0xfd, 7: network, 15: host})
}

func (r *rig) at(network, host byte, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(r.addr(network, host), port)
}

func (r *rig) subnet(network, host byte) []netip.Prefix {
	addr := r.addr(network, host)
	return []netip.Prefix{netip.PrefixFrom(addr, addr.BitLen()-8)}
}

func newRig(t *testing.T, family model.Family) *rig {
	r := &rig{T: t, family: family, node: namespace(t, "node"), pool: PoolID{Port: 1}}
	must(t, r.node.Forward())
	must(t, r.node.AddBridge("cni0", 1500, r.subnet(podNet, 1)...))
	must(t, r.node.SetSysctls("net.bridge.bridge-nf-call-iptables=1", "net.bridge.bridge-nf-call-ip6tables=1",
		"net.ipv4.icmp_ratemask=0", "net.ipv6.icmp.ratelimit=0"))
	r.pod = r.attach("pod", netlab.End{Name: "veth0", Bridge: "cni0"}, podNet, 2)
	r.peer = r.attach("peer", netlab.End{Name: "veth1", Bridge: "cni0"}, podNet, 3)
	r.outside = r.attach("outside", netlab.End{Name: "ext0", Addresses: r.subnet(outsideNet, 1)}, outsideNet, 2)
	r.remote = r.attach("remote", netlab.End{Name: "far0", Addresses: r.subnet(remoteNet, 1)}, remoteNet, 2)
	must(t, r.node.SetRoutes(netlab.Route{To: netlab.Everywhere(r.addr(0, 0)), Via: r.addr(outsideNet, 2)}))

	r.clusterIP, r.balancer, r.nodePort = r.at(serviceNet, 1, 80), r.at(serviceNet, 200, 80), r.at(outsideNet, 1, 30080)
	r.table = openIn(t, r.node)
	r.setNode(Node{})
	r.table.SetEndpoint(podEndpoint, r.at(podNet, 2, 8080), true)
	r.table.SetEndpoint(peerEndpoint, r.at(podNet, 3, 8080), true)
	r.table.SetEndpoint(remoteEndpoint, r.at(remoteNet, 2, 8080), false)
	r.table.SetPool(r.pool, []uint32{remoteEndpoint}, false)
	r.setFrontends(Frontend{Pool: r.pool})
	must(t, r.table.SetActive(true))
	return r
}

// attach makes a host with an echo server. Without offloads, it checks every checksum.
func (r *rig) attach(name string, end netlab.End, network, host byte) *netlab.Namespace {
	ns := namespace(r, name)
	end.In = r.node
	must(r, netlab.Connect(end, netlab.End{In: ns, Name: "eth0", Addresses: r.subnet(network, host)}, 0))
	must(r, errors.Join(ns.SetOffloads("eth0", false), r.node.SetOffloads(end.Name, false)))
	must(r, ns.SetRoutes(netlab.Route{To: netlab.Everywhere(r.addr(0, 0)), Via: r.addr(network, 1)}))
	r.serve(ns, name, r.at(network, host, 8080))
	return ns
}

func (r *rig) serve(ns *netlab.Namespace, name string, at ...netip.AddrPort) {
	server, err := echo.Serve(ns, name, at...)
	must(r, err)
	r.Cleanup(server.Close)
}

func (r *rig) setNode(node Node) {
	node.NodePortAddresses = []netip.Addr{r.nodePort.Addr()}
	r.table.SetNode(node)
}

// setFrontends sets the three frontends for each protocol, and commits.
func (r *rig) setFrontends(f Frontend) {
	for kind, addr := range map[model.FrontendKind]netip.AddrPort{
		model.ClusterIP: r.clusterIP, model.LoadBalancer: r.balancer,
		model.NodePort: netip.AddrPortFrom(r.family.Unspecified(), r.nodePort.Port()),
	} {
		f.Kind = kind
		for _, protocol := range serviceProtocols() {
			r.table.SetFrontend(protocol, addr, f)
		}
	}
	must(r, r.table.Commit())
}

// tagArrivals stands in for the eBPF hook: it gives a priority to all that arrives for a frontend's port.
func (r *rig) tagArrivals(priority uint32) {
	nft(r, r.node, `add table inet tagger; delete table inet tagger; table inet tagger { chain in {
		type filter hook prerouting priority raw
		th dport { 80, 30080 } meta priority set `+classID(priority)+` ; }; }`)
}

func (r *rig) dial(
	from *netlab.Namespace, network string, to netip.AddrPort, priority uint32, limit time.Duration,
) (*echo.Conn, error) {
	dialer := &net.Dialer{Timeout: limit, Control: func(_, _ string, raw syscall.RawConn) (err error) {
		set := func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PRIORITY, int(int32(priority)))
		}
		return errors.Join(raw.Control(set), err)
	}}
	conn, err := from.DialWith(r.Context(), dialer, network, to.String())
	if err != nil {
		return nil, err
	}
	// The socket keeps its port until the test ends, so that no later flow meets this one's conntrack entry.
	r.Cleanup(func() { _ = conn.Close() })
	return echo.NewConn(conn, limit), nil
}

// expect makes a TCP and a UDP flow. Each must be "refused", meet "silence", or reach the server of that name, with
// " masqueraded" added if that sees another source address than the client's.
func (r *rig) expect(from *netlab.Namespace, to netip.AddrPort, priority uint32, want string) {
	r.Helper()
	limit := patience
	if want == "silence" {
		limit = silence
	}
	for _, network := range []string{"tcp", "udp"} {
		if got := r.outcome(from, network, to, priority, limit); got != want {
			r.Errorf("%s from %s to %s with priority %#x: got %s, want %s",
				network, from.Name(), to, priority, got, want)
		}
	}
}

func (r *rig) outcome(
	from *netlab.Namespace, network string, to netip.AddrPort, priority uint32, limit time.Duration,
) string {
	var reply echo.Reply
	conn, err := r.dial(from, network, to, priority, limit)
	if err == nil {
		reply, err = conn.Ask()
	}
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return "refused"
	case errors.Is(err, unix.EPERM) && from == r.node: // A local sender of UDP is told that netfilter dropped it.
		if _, err := conn.Read(make([]byte, 1)); errors.Is(err, unix.ECONNREFUSED) {
			return "refused"
		}
		return "silence"
	case os.IsTimeout(err), errors.Is(err, os.ErrDeadlineExceeded):
		return "silence"
	case err != nil:
		return err.Error()
	case reply.Source.Addr() != conn.Source().Addr():
		return reply.Server + " masqueraded"
	}
	return reply.Server
}
