package hostnet

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func (r *rig) relayIndex() int {
	r.t.Helper()
	link, err := r.node.Link(RelayLink)
	must(r.t, err)
	return link.Attrs().Index
}

// expectJoined checks that what the relay sends to any address reaches RelayLink, and that
// the relay's namespace takes any address that arrives for its own.
func (r *rig) expectJoined(h *Host, relay place) {
	r.t.Helper()
	if got, want := h.Status().State.RelayIndex, r.relayIndex(); got != want {
		r.t.Errorf("eBPF was told of link %d, and %s is %d", got, RelayLink, want)
	}
	for from, to := range map[string]string{"10.1.0.1": "10.96.0.1", "fd00:1::1": "fd00:96::1"} {
		arriving := relay.ip("route get " + to + " from " + from + " iif " + InnerLink)
		if !strings.HasPrefix(arriving, "local ") {
			r.t.Errorf("a packet for %s is not delivered: %s", to, arriving)
		}
		r.expectToCross(relay, netip.MustParseAddr(from), netip.MustParseAddr(to))
	}
}

// expectToCross sends a datagram from an address that the relay does not hold, as its sockets do.
func (r *rig) expectToCross(relay place, from, to netip.Addr) {
	r.t.Helper()
	var capture *os.File
	index := r.relayIndex()
	r.do(func() error {
		const everyProtocol = unix.ETH_P_ALL << 8 // in network order
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		capture = os.NewFile(uintptr(fd), "capture")
		return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: index})
	})
	defer capture.Close()

	dialer := &net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(netip.AddrPortFrom(from, 0)), Control: beTransparent}
	conn, err := relay.DialWith(r.t.Context(), dialer, "udp", netip.AddrPortFrom(to, 53).String())
	must(r.t, err)
	defer conn.Close()
	const payload = "across the veth"
	packet := make([]byte, 1500)
	// The kernel starts a new link's queue a moment after the link is up, and drops packets until then.
	eventually(r.t, "a datagram to "+to.String(), func() bool {
		_, err := conn.Write([]byte(payload))
		must(r.t, err)
		must(r.t, capture.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
		n, _ := capture.Read(packet)
		return strings.HasSuffix(string(packet[:n]), payload)
	})
}

func beTransparent(_, _ string, raw syscall.RawConn) (err error) {
	failure := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_TRANSPARENT, 1) })
	return errors.Join(failure, err)
}

func TestTheRelayLinkGivesTheNodeNoAddressRuleOrRoute(t *testing.T) {
	r := newRig(t)
	before := r.node.routing()
	h := r.attach()
	r.expectJoined(h, r.relay)
	if diff := cmp.Diff(before, r.node.routing()); diff != "" {
		t.Errorf("the node's routing has changed:\n%s", diff)
	}
	for _, link := range h.Status().State.Links {
		if link.Name == RelayLink {
			t.Error("the relay's link is served like any other")
		}
	}
	r.pass(h, changes{all: true})
	for part, repairs := range h.Status().Repairs {
		if repairs != 0 {
			t.Errorf("%d repairs of part %s, which nobody has touched", repairs, part)
		}
	}
}

func TestADeletedRelayLinkIsMadeAgain(t *testing.T) {
	r := newRig(t)
	h := r.attach()
	r.run(h)
	for range 2 {
		old := r.relayIndex()
		r.node.ip("link delete " + RelayLink)
		eventually(t, "a new link", func() bool {
			status := h.Status()
			return status.Err == nil && status.State.RelayIndex != old && status.State.RelayIndex != 0
		})
		r.expectJoined(h, r.relay)
	}
	if repairs := h.Status().Repairs[PartLink]; repairs < 2 {
		t.Errorf("%d repairs were counted, want 2", repairs)
	}
}

func TestDamageToEitherEndIsRepaired(t *testing.T) {
	r := newRig(t)
	h := r.attach()
	index := r.relayIndex()
	for _, damage := range []struct {
		where   place
		command string
	}{
		{r.node, "link set " + RelayLink + " down"},
		{r.node, "link set " + RelayLink + " mtu 1500"},
		{r.relay, "link set " + InnerLink + " down"},
		{r.relay, "link set " + InnerLink + " address 02:00:00:00:00:01"},
		{r.relay, "link set lo down"},
		{r.relay, "-4 rule delete table 100"},
		{r.relay, "-6 route flush table 100"},
		{r.relay, "-4 route delete default"},
	} {
		before := h.Status().Repairs[PartLink]
		damage.where.ip(damage.command)
		r.pass(h, changes{silent: true})
		r.expectJoined(h, r.relay)
		r.pass(h, changes{silent: true})
		if repairs := h.Status().Repairs[PartLink] - before; repairs != 1 {
			t.Errorf("%s: %d repairs, want 1", damage.command, repairs)
		}
	}
	if r.relayIndex() != index {
		t.Error("the link was replaced")
	}
}

func TestASuccessorKeepsTheLinkOnlyIfItLeadsToItsNamespace(t *testing.T) {
	r := newRig(t)
	r.attach().Close()
	index := r.relayIndex()
	r.attach().Close()
	if r.relayIndex() != index {
		t.Error("a successor with the same namespace replaced the link")
	}

	other := newPlace(t, "another relay")
	h, err := r.tryAttach(other)
	must(t, err)
	r.expectJoined(h, other)
	if _, err := r.relay.Link(InnerLink); err == nil {
		t.Error("the old namespace still has its link")
	}
}

func TestTheInnerLinkGivesWayToALinkThatHasItsIndex(t *testing.T) {
	r := newRig(t)
	r.relay.ip("link add squatter index 2 type bridge")
	r.expectJoined(r.attach(), r.relay)
}

func TestAFailedAttachLeavesTheNodeAsItWas(t *testing.T) {
	r := newRig(t)
	r.node.ip("link add " + RelayLink + " type bridge")
	before := r.node.routing() + r.node.ip("-brief link show "+RelayLink)
	for want, relay := range map[string]place{"the node's own": r.node, "rename it": r.relay} {
		if _, err := r.tryAttach(relay); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want an error with %q, got %v", want, err)
		}
		if diff := cmp.Diff(before, r.node.routing()+r.node.ip("-brief link show "+RelayLink)); diff != "" {
			t.Errorf("the node has changed:\n%s", diff)
		}
	}
}

func TestCleanupLeavesNothing(t *testing.T) {
	for kind, newAttacher := range map[string]func(*kernel, pins) attacher{
		"the kernel's best": bestAttacher,
		"clsact":            func(k *kernel, p pins) attacher { return &clsact{kernel: k, pins: p} },
	} {
		t.Run(kind, func(t *testing.T) {
			r := newRig(t)
			r.newAttacher = newAttacher
			before := r.node.routing()
			h := r.attach()
			r.apply(h, serviceRanges)
			r.expectAttached("eth0")
			h.Close()

			for range 2 {
				r.do(func() error { return Cleanup(r.pinDir) })
			}
			r.expectAttached()
			if diff := cmp.Diff(before, r.node.routing()); diff != "" {
				t.Errorf("the node's routing has changed:\n%s", diff)
			}
			if _, err := r.node.Link(RelayLink); err == nil {
				t.Error("the relay's link is left")
			}
			if _, err := os.Stat(string(pinsIn(r.pinDir))); err == nil {
				t.Error("the pins are left")
			}
			qdiscs, err := r.node.Netlink().QdiscList(nil)
			must(t, err)
			if slices.ContainsFunc(qdiscs, func(q netlink.Qdisc) bool { return q.Type() == "clsact" }) {
				t.Errorf("a qdisc is left: %v", qdiscs)
			}
			r.expectLookups(0)
		})
	}
}

func (r *rig) expectAttached(want ...string) {
	r.t.Helper()
	var got []string
	r.do(func() (err error) {
		got, err = AttachedLinks(r.pinDir)
		return err
	})
	if !slices.Equal(got, want) {
		r.t.Errorf("the links with programs are %v, want %v", got, want)
	}
}

// expectLookups counts the programs on the node's socket lookups.
func (r *rig) expectLookups(want int) {
	r.t.Helper()
	found, err := link.QueryPrograms(link.QueryOptions{Target: r.node.FD(), Attach: ebpf.AttachSkLookup})
	must(r.t, err)
	if len(found.Programs) != want {
		r.t.Errorf("the node's socket lookups run %d programs, want %d", len(found.Programs), want)
	}
}
