package datapath

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
)

// patience bounds a wait for something that should happen.
const patience = 20 * time.Second

// network is a rig with its programs attached, so that frames pass netfilter and routing too.
// The test plays every other party, through one packet socket that has the far end of each link.
//
//	clients -- [ node ] -- endpoints
//	              |
//	            relay
type network struct {
	*rig
	node, far                 *netlab.Namespace
	clients, endpoints, relay *wire
	tap                       int
}

type wire struct{ near, far *netlink.LinkAttrs }

func newNetwork(t *testing.T) *network {
	n := &network{rig: openRig(t, Options{PinDir: newPinDir(t), Bypass: true})}
	var err error
	n.node, err = netlab.Open("node", "/proc/self/ns/net")
	must(t, err)
	t.Cleanup(n.node.Close)
	n.far, err = netlab.New("far")
	must(t, err)
	t.Cleanup(n.far.Close)
	must(t, n.node.Forward())
	must(t, netlink.ConntrackTableFlush(netlink.ConntrackTable))

	n.relay = n.addWire("relay", contract.RelayLinkIndex)
	n.clients, n.endpoints = n.addWire("clients", 0), n.addWire("endpoints", 0)
	must(t, n.node.AddAddresses("endpoints", netlab.Only(nodeAddrs[model.IPv4]), netlab.Only(nodeAddrs[model.IPv6])))
	n.attach(n.relay, netlink.HANDLE_MIN_INGRESS, bpf.CProgSluiceReturn)
	for network, w := range map[byte]*wire{clientNet: n.clients, endpointNet: n.endpoints} {
		n.attach(w, netlink.HANDLE_MIN_INGRESS, bpf.CProgSluiceIngress)
		n.attach(w, netlink.HANDLE_MIN_EGRESS, bpf.CProgSluiceEgress)
		n.route(network, w)
	}
	// The bypass has two ways out: into a veth's peer, and through a link's queue. Each link gets one.
	n.setLinks(n.relay.near.Index,
		hostnet.Link{
			Index: n.clients.near.Index, MAC: n.clients.near.HardwareAddr,
			PlainIngress: true, PlainEgress: true, Peer: true,
		},
		hostnet.Link{Index: n.endpoints.near.Index, MAC: n.endpoints.near.HardwareAddr, PlainIngress: true},
	)

	n.tap = n.packetSocket()
	t.Cleanup(func() { _ = unix.Close(n.tap) })
	must(t, unix.Bind(n.tap, &unix.SockaddrLinklayer{Protocol: native.Uint16([]byte{0, unix.ETH_P_ALL})}))
	must(t, unix.SetsockoptInt(n.tap, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1))
	n.kernel.UseFrames(n.packetSocket())
	n.openRelay()
	must(t, n.StandBy(false))
	return n
}

// addWire makes a veth. With an index of zero, the kernel chooses one.
func (n *network) addWire(name string, farIndex int) *wire {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Index = name, farIndex
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = name, netlink.NsFd(n.node.FD())
	must(n.t, n.far.Netlink().LinkAdd(veth))
	n.t.Cleanup(func() { must(n.t, n.node.DeleteLink(name)) })
	must(n.t, errors.Join(n.node.SetUp(name, true), n.far.SetUp(name, true)))
	w := &wire{n.awaitLink(n.node, name), n.awaitLink(n.far, name)}
	must(n.t, netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: w.near.Index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}))
	return w
}

// awaitLink waits for the kernel to notice the carrier. Until then, the link discards what it is given.
func (n *network) awaitLink(ns *netlab.Namespace, name string) *netlink.LinkAttrs {
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Millisecond) {
		link, err := ns.Link(name)
		must(n.t, err)
		if link.Attrs().OperState == netlink.OperUp {
			return link.Attrs()
		}
		if time.Now().After(deadline) {
			n.t.Fatalf("link %s has not come up", name)
		}
	}
}

func (n *network) attach(w *wire, parent uint32, program string) {
	must(n.t, netlink.FilterAdd(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: w.near.Index, Parent: parent, Protocol: unix.ETH_P_ALL},
		Fd:          n.collection.Programs[program].FD(), DirectAction: true,
	}))
}

// route sends a network's packets to the MAC that the wire's far end has.
func (n *network) route(network byte, w *wire) {
	for first, gateway := range map[netip.Addr]string{
		netip.AddrFrom4([4]byte{network}): "192.0.2.1", netip.AddrFrom16([16]byte{network}): "fe80::1",
	} {
		via := netip.MustParseAddr(gateway)
		must(n.t, n.node.SetNeighbour(w.near.Name, via, w.far.HardwareAddr))
		must(n.t, n.node.SetRoutes(netlab.Route{To: netip.PrefixFrom(first, 8), Via: via, Link: w.near.Name}))
	}
}

func (n *network) packetSocket() (fd int) {
	must(n.t, n.far.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	}))
	return fd
}

func (n *network) send(w *wire, frame []byte) {
	n.t.Helper()
	frame = slices.Concat(w.near.HardwareAddr, w.far.HardwareAddr, frame[12:])
	must(n.t, unix.Sendto(n.tap, frame, 0, &unix.SockaddrLinklayer{Ifindex: w.far.Index}))
}

// receive returns the next frame that the node has sent on any link, or nil.
func (n *network) receive(wait time.Duration) (farIndex int, frame []byte) {
	frame = make([]byte, 2000)
	for deadline := time.Now().Add(wait); ; {
		size, from, err := unix.Recvfrom(n.tap, frame, 0)
		if errors.Is(err, unix.EAGAIN) {
			if !time.Now().Before(deadline) {
				return 0, nil
			}
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(n.tap), Events: unix.POLLIN}}, 100)
			continue
		}
		must(n.t, err)
		// IPv6 announces each new link by multicast.
		if link, _ := from.(*unix.SockaddrLinklayer); link.Pkttype != unix.PACKET_MULTICAST {
			return link.Ifindex, frame[:size]
		}
	}
}

// take returns the node's next frame, which must be on the wire and have its MACs.
func (n *network) take(step string, w *wire) []byte {
	n.t.Helper()
	index, frame := n.receive(patience)
	if index != w.far.Index {
		n.t.Fatalf("%s: nothing came to the %s, and link %d got % x", step, w.near.Name, index, frame)
	}
	if macs := slices.Concat(w.far.HardwareAddr, w.near.HardwareAddr); w != n.relay && !bytes.HasPrefix(frame, macs) {
		n.t.Fatalf("%s: a frame for %s", step, net.HardwareAddr(frame[:6]))
	}
	return frame
}

func (n *network) expect(step string, w *wire, want []byte) {
	n.t.Helper()
	n.compare(step, n.take(step, w), want)
}

// compare leaves out the MACs, and the id and flags that the daemon gives the IPv4 packets that it builds.
func (n *network) compare(step string, got, want []byte) {
	n.t.Helper()
	if ip := got[ethernetSize:]; ip[0] == 0x45 && internetChecksum(ip[:20]) == 0 {
		clear(ip[4:8])
		sumIPv4(ip)
	}
	if !bytes.Equal(got[12:], want[12:]) {
		n.t.Fatalf("%s:\n got % x\nwant % x", step, got[12:min(len(got), 120)], want[12:min(len(want), 120)])
	}
}

// expectNothing need not wait. A veth delivers within the sender's system call, and a frame
// that a busy kernel put off would fail the next expectation.
func (n *network) expectNothing(step string) {
	n.t.Helper()
	if index, frame := n.receive(0); frame != nil {
		n.t.Fatalf("%s: link %d got % x", step, index, frame)
	}
}

// expectFirst takes a flow's first packet at the endpoint, and returns the source that it has there.
func (n *network) expectFirst(way route, endpoint netip.AddrPort) netip.AddrPort {
	n.t.Helper()
	const step = "the first packet"
	got, source := n.take(step, n.endpoints), way.client
	if way.masquerades {
		port := be.Uint16(got[len(got)-len(way.first.transport()):])
		source = netip.AddrPortFrom(nodeAddrs[model.FamilyOf(source.Addr())], port)
	}
	n.compare(step, got, way.first.between(source, endpoint).routed())
	return source
}

// path is a flow that has reached its endpoint.
type path struct {
	route
	source netip.AddrPort
}

// request sends a packet from the client, which must reach the endpoint translated.
func (n *network) request(step string, way path, p packet) {
	n.t.Helper()
	n.send(n.clients, p.between(way.client, way.frontend).frame())
	n.expect(step, n.endpoints, p.between(way.source, way.endpoint).routed())
}

// reply sends a packet from the endpoint, which must reach the client translated back.
func (n *network) reply(step string, way path, p packet) {
	n.t.Helper()
	n.send(n.endpoints, p.between(way.endpoint, way.source).frame())
	n.expect(step, n.clients, p.between(way.frontend, way.client).routed())
}

// establish makes a flow of TCP or UDP in the direct lane. An endpoint's TCP starts at the client's number.
func (n *network) establish(way route) path {
	n.t.Helper()
	n.send(n.clients, way.first.frame())
	opened, p := path{way, n.expectFirst(way, way.endpoint)}, way.first
	p.flags, p.ack = syn|ack, p.seq+1
	n.reply("the answer", opened, p)
	p.flags, p.seq = ack, p.seq+1
	n.request("the client's second packet", opened, p)
	return opened
}
