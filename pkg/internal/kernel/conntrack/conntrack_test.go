package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/internal/netlab"
)

func TestMain(m *testing.M) { netlab.Main(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// rules translate port 80, and put port 82 in a zone. A sender is told of a packet that conntrack finds invalid. No
// packet is delivered, so the node's own stack never answers.
const rules = `table inet test {
	chain zones { type filter hook output priority raw; th dport 82 ct zone set 7; }
	chain translate { type nat hook output priority -100;
		meta l4proto { tcp, udp } th dport 80 dnat ip to 10.0.0.3:8080
		meta l4proto { tcp, udp } th dport 80 dnat ip6 to [fd00::3]:8080
	}
	chain judge { type filter hook output priority filter; ct state invalid drop; }
	chain discard { type filter hook prerouting priority raw; drop; }
}`

// hosts are three addresses of the rig's loopback.
type hosts struct{ client, frontend, endpoint netip.AddrPort }

func hostsOf(family model.Family) hosts {
	at := netip.MustParseAddrPort
	if family == model.IPv4 {
		return hosts{at("10.0.0.1:5000"), at("10.0.0.2:80"), at("10.0.0.3:8080")}
	}
	return hosts{at("[fd00::1]:5000"), at("[fd00::2]:80"), at("[fd00::3]:8080")}
}

func withPort(addr netip.AddrPort, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr(), port)
}

// rig is a namespace without links. The tests use its table from outside.
type rig struct {
	testing.TB
	ns    *netlab.Namespace
	table *Table
}

func newRig(t testing.TB) *rig {
	ns, err := netlab.New("node")
	must(t, err)
	t.Cleanup(ns.Close)
	for _, family := range model.Families() {
		h := hostsOf(family)
		for _, host := range []netip.AddrPort{h.client, h.frontend, h.endpoint} {
			must(t, ns.AddAddresses("lo", netlab.Only(host.Addr())))
		}
	}
	nft := exec.Command("nft", rules)
	nft.Stderr = os.Stderr
	must(t, ns.Run(nft))
	r := &rig{TB: t, ns: ns}
	must(t, ns.Do(func() (err error) {
		r.table, err = Open()
		return err
	}))
	t.Cleanup(r.table.Close)
	return r
}

func eachFamily(t *testing.T, test func(r *rig, h hosts)) {
	for _, family := range model.Families() {
		t.Run(family.String(), func(t *testing.T) { test(newRig(t), hostsOf(family)) })
	}
}

// send fills in a packet's ports, sends it from a raw socket and reports whether conntrack found it valid.
func (r *rig) send(protocol model.Protocol, from, to netip.AddrPort, packet []byte) (valid bool) {
	r.Helper()
	network := fmt.Sprintf("ip%d:%d", model.FamilyOf(from.Addr()), protocol)
	dialer := &net.Dialer{LocalAddr: &net.IPAddr{IP: from.Addr().AsSlice()}}
	conn, err := r.ns.DialWith(r.Context(), dialer, network, to.Addr().String())
	must(r, err)
	defer conn.Close()
	binary.BigEndian.PutUint16(packet, from.Port())
	binary.BigEndian.PutUint16(packet[2:], to.Port())
	_, err = conn.Write(packet)
	if errors.Is(err, unix.EPERM) {
		return false
	}
	must(r, err)
	return true
}

func (r *rig) datagram(from, to netip.AddrPort) {
	r.Helper()
	const lengthOffset, length = 5, 8
	if !r.send(model.UDP, from, to, []byte{lengthOffset: length, length - 1: 0}) {
		r.Fatalf("a datagram from %s to %s is invalid", from, to)
	}
}

const syn, rst, ack = 0x02, 0x04, 0x10

func (r *rig) segment(from, to netip.AddrPort, flags byte, sequence, acknowledged uint32) (valid bool) {
	r.Helper()
	const length, window = 20, 1000
	header := make([]byte, length)
	binary.BigEndian.PutUint32(header[4:], sequence)
	binary.BigEndian.PutUint32(header[8:], acknowledged)
	header[12], header[13] = length/4<<4, flags
	binary.BigEndian.PutUint16(header[14:], window)
	return r.send(model.TCP, from, to, header)
}

// next is the sequence number of both sides after connect.
const next = 1001

func (r *rig) connect(h hosts) {
	r.Helper()
	valid := r.segment(h.client, h.frontend, syn, next-1, 0) &&
		r.segment(h.endpoint, h.client, syn|ack, next-1, next) &&
		r.segment(h.client, h.frontend, ack, next, next)
	if !valid {
		r.Fatal("the handshake is invalid")
	}
}

// udpEntries returns the set of the entries that DeleteUDP offers.
func (r *rig) udpEntries() map[string]bool {
	r.Helper()
	entries := map[string]bool{}
	deleted, err := r.table.DeleteUDP(func(client, frontend, endpoint netip.AddrPort) bool {
		entries[fmt.Sprint(client, frontend, endpoint)] = true
		return false
	})
	must(r, err)
	if deleted != 0 {
		r.Errorf("deleted %d entries that were not stale", deleted)
	}
	return entries
}

func TestLoosenAcceptsWhatFollowsMissedPackets(t *testing.T) {
	eachFamily(t, func(r *rig, h hosts) {
		// After 3 GiB, a sequence number seems to come before those that conntrack has seen.
		const soon, late = next + 1<<20, next + 3<<30
		for name, packet := range map[string]func() bool{
			"the client's segment":   func() bool { return r.segment(h.client, h.frontend, ack, next, soon) },
			"the endpoint's segment": func() bool { return r.segment(h.endpoint, h.client, ack, next, soon) },
			"the client's reset":     func() bool { return r.segment(h.client, h.frontend, rst, late, 0) },
			"the endpoint's reset":   func() bool { return r.segment(h.endpoint, h.client, rst, late, 0) },
		} {
			h.client = withPort(h.client, h.client.Port()+1)
			r.connect(h)
			if packet() {
				r.Errorf("%s is valid before Loosen", name)
			}
			must(r, r.table.Loosen(h.client, h.frontend))
			if !packet() {
				r.Errorf("%s is invalid after Loosen", name)
			}
		}
	})
}

func TestDeleteRemovesOnlyItsEntry(t *testing.T) {
	eachFamily(t, func(r *rig, h hosts) {
		r.connect(h)
		r.datagram(h.client, h.frontend)
		for range 2 {
			must(r, r.table.Delete(model.TCP, h.client, h.frontend))
			err := r.table.Loosen(h.client, h.frontend)
			if !errors.Is(err, os.ErrNotExist) {
				r.Errorf("Loosen after Delete: got %v, want os.ErrNotExist", err)
			}
		}
		if entries := r.udpEntries(); len(entries) != 1 {
			r.Errorf("got %v, want the UDP entry", entries)
		}
		must(r, r.table.Delete(model.UDP, h.client, h.frontend))
		if entries := r.udpEntries(); len(entries) != 0 {
			r.Errorf("got %v, want no entry", entries)
		}
	})
}

func TestBadAddressesAreRefused(t *testing.T) {
	r := newRig(t)
	v4, v6 := hostsOf(model.IPv4), hostsOf(model.IPv6)
	r.connect(v4)
	for _, pair := range [][2]netip.AddrPort{{}, {v4.client, {}}, {v4.client, v6.frontend}, {v6.client, v4.frontend}} {
		err := r.table.Delete(model.TCP, pair[0], pair[1])
		if err == nil {
			t.Errorf("Delete accepted %v", pair)
		}
	}
	mapped := netip.AddrPortFrom(netip.AddrFrom16(v4.client.Addr().As16()), v4.client.Port())
	must(t, r.table.Loosen(mapped, v4.frontend))
}

func TestDeleteUDP(t *testing.T) {
	r := newRig(t)
	all, kept := map[string]bool{}, map[string]bool{}
	for _, family := range model.Families() {
		h := hostsOf(family)
		r.connect(h)
		untranslated, zoned := withPort(h.frontend, 81), withPort(h.frontend, 82)
		endpoints := map[netip.AddrPort]netip.AddrPort{h.frontend: h.endpoint, untranslated: untranslated, zoned: zoned}
		for frontend, endpoint := range endpoints {
			other := withPort(h.client, h.client.Port()+1)
			r.datagram(h.client, frontend)
			r.datagram(other, frontend)
			all[fmt.Sprint(h.client, frontend, endpoint)] = true
			all[fmt.Sprint(other, frontend, endpoint)] = true
			kept[fmt.Sprint(other, frontend, endpoint)] = true
		}
	}
	if diff := cmp.Diff(all, r.udpEntries()); diff != "" {
		t.Errorf("before:\n%s", diff)
	}
	deleted, err := r.table.DeleteUDP(func(client, frontend, endpoint netip.AddrPort) bool {
		return !kept[fmt.Sprint(client, frontend, endpoint)]
	})
	must(t, err)
	if want := len(all) - len(kept); deleted != want {
		t.Errorf("deleted %d entries, want %d", deleted, want)
	}
	if diff := cmp.Diff(kept, r.udpEntries()); diff != "" {
		t.Errorf("after:\n%s", diff)
	}
	for _, family := range model.Families() {
		must(t, r.table.Loosen(hostsOf(family).client, hostsOf(family).frontend))
	}
}

func TestDeleteUDPDoesNotCountAnEntryThatHasGone(t *testing.T) {
	eachFamily(t, func(r *rig, h hosts) {
		r.datagram(h.client, h.frontend)
		deleted, err := r.table.DeleteUDP(func(client, frontend, _ netip.AddrPort) bool {
			must(r, r.table.Delete(model.UDP, client, frontend))
			return true
		})
		if deleted != 0 || err != nil {
			r.Errorf("got %d and %v, want 0 and no error", deleted, err)
		}
	})
}

// create adds untranslated entries, much faster than packets would.
func (r *rig) create(protocol model.Protocol, count int) {
	const replyKind, timeoutSeconds = unix.NLA_F_NESTED | nl.CTA_TUPLE_REPLY, 600
	frontend := hostsOf(model.IPv4).frontend
	for i := range count {
		client := netip.AddrPortFrom(netip.AddrFrom4([4]byte{11, byte(i >> 16), byte(i >> 8), byte(i)}), 5000)
		reply := tuple{protocol, frontend, client}.attribute()
		reply.Type = replyKind
		request := newRequest(nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_ACK|unix.NLM_F_CREATE, model.IPv4)
		request.AddData(tuple{protocol, client, frontend}.attribute())
		request.AddData(reply)
		request.AddData(nl.NewRtAttr(nl.CTA_TIMEOUT, nl.BEUint32Attr(timeoutSeconds)))
		must(r, r.table.execute(request))
	}
}

func everyEntry(_, _, _ netip.AddrPort) bool { return true }

func TestConcurrentUse(t *testing.T) {
	const entries, workers = 2000, 4
	r, h := newRig(t), hostsOf(model.IPv4)
	r.connect(h)
	r.create(model.UDP, entries)
	var group errgroup.Group
	var counts [workers]int
	for i := range workers {
		group.Go(func() (err error) {
			counts[i], err = r.table.DeleteUDP(everyEntry)
			return err
		})
		group.Go(func() (err error) {
			for range 100 {
				err = errors.Join(err, r.table.Loosen(h.client, h.frontend))
				err = errors.Join(err, r.table.Delete(model.SCTP, h.client, h.frontend))
			}
			return err
		})
	}
	must(t, group.Wait())
	total := 0
	for _, count := range counts {
		total += count
	}
	if total != entries {
		t.Errorf("deleted %v entries, want %d in all", counts, entries)
	}
}

func TestClosedTableFails(t *testing.T) {
	r, h := newRig(t), hostsOf(model.IPv4)
	r.table.Close()
	err := r.table.Delete(model.TCP, h.client, h.frontend)
	if !errors.Is(err, net.ErrClosed) {
		t.Errorf("Delete: got %v, want net.ErrClosed", err)
	}
	_, err = r.table.DeleteUDP(everyEntry)
	if err == nil {
		t.Error("DeleteUDP succeeded")
	}
}

func BenchmarkLoosen(b *testing.B) {
	r, h := newRig(b), hostsOf(model.IPv4)
	r.connect(h)
	b.ReportAllocs()
	for b.Loop() {
		must(b, r.table.Loosen(h.client, h.frontend))
	}
}

func BenchmarkWalkAmong100000TCPEntries(b *testing.B) {
	r := newRig(b)
	r.create(model.TCP, 100_000)
	r.create(model.UDP, 1000)
	b.ReportAllocs()
	for b.Loop() {
		_, err := r.table.DeleteUDP(func(_, _, _ netip.AddrPort) bool { return false })
		must(b, err)
	}
}
