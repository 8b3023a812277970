package datapath

import (
	"encoding/binary"
	"net"
	"os"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/cilium/ebpf/ringbuf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// These find the counts of forwarded packets. That of IPv4 is the sixth figure of its line.
var forwardCounters = map[string]*regexp.Regexp{
	"/proc/net/snmp":  regexp.MustCompile(`(?m)^Ip:(?: \d+){5} (\d+)`),
	"/proc/net/snmp6": regexp.MustCompile(`Ip6OutForwDatagrams\s+(\d+)`),
}

func (n *network) countForwarded() (total int) {
	for path, pattern := range forwardCounters {
		text, err := os.ReadFile(path)
		must(n.t, err)
		count, err := strconv.Atoi(string(pattern.FindSubmatch(text)[1]))
		must(n.t, err)
		total += count
	}
	return total
}

// bypasses reports whether the node's IP stack forwarded nothing during the call.
func (n *network) bypasses(exchange func()) bool {
	before := n.countForwarded()
	exchange()
	return n.countForwarded() == before
}

// lasting returns a flow that is being bypassed in both directions, and the packet that was its probe.
func (n *network) lasting(g generator, protocol model.Protocol) (path, packet) {
	n.t.Helper()
	way := n.establish(g.route(n.rig, protocol, model.Direct))
	id := n.find(way.route).ID
	n.edit(id, func(flow *bpf.CFlow) { flow.Created -= uint64(time.Second) })

	probe := way.first.with(ack)
	probe.seq, probe.ack, probe.payload = probe.seq+1, probe.seq+1, g.bytes(1000)
	if protocol == model.TCP {
		n.awaitLoosening(way, probe)
	}
	n.setProbeAge(way, time.Minute)
	n.request("the client's probe", way, probe)
	n.reply("the endpoint's probe", way, probe)
	n.edit(id, func(flow *bpf.CFlow) {
		if !flow.Hops[clientSide].Open || !flow.Hops[endpointSide].Open {
			n.t.Fatalf("the %s probes started no bypass: %+v", protocol, flow.Hops)
		}
	})
	return way, probe
}

// awaitLoosening has the connection carry enough to ask for it, and plays the daemon's part.
func (n *network) awaitLoosening(way path, p packet) {
	n.t.Helper()
	requests, err := ringbuf.NewReader(n.maps[bpf.CMapLoosenings])
	must(n.t, err)
	defer requests.Close()
	for range 5 {
		if n.bypasses(func() { n.request("a segment that conntrack must see", way, p) }) {
			n.t.Fatal("a segment skipped a conntrack that was still strict")
		}
	}
	requests.SetDeadline(time.Now())
	record, err := requests.Read()
	must(n.t, err)
	var request bpf.CLoosening
	_, err = binary.Decode(record.RawSample, native, &request)
	must(n.t, err)
	must(n.t, n.kernel.loosen(flowID(request.Slot, request.Generation), &request.Tuple))
	if requests.AvailableBytes() > 0 {
		n.t.Fatal("the connection asked twice")
	}
}

func (n *network) setProbeAge(way path, age time.Duration) {
	n.edit(n.find(way.route).ID, func(flow *bpf.CFlow) {
		// eBPF's own reading of the clock may be a tick behind.
		then := kernelMilliseconds() - uint32(age.Milliseconds()) - 10
		flow.Hops[clientSide].Probed, flow.Hops[endpointSide].Probed = then, then
	})
}

func TestAReplayMakesThePacketThatNetfilterWould(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	for range 50 {
		way, p := n.lasting(g, []model.Protocol{model.TCP, model.UDP}[g.IntN(2)])
		bypassed := n.bypasses(func() {
			for range 10 {
				n.setProbeAge(way, 0)
				p.payload, p.unsummed = g.bytes(g.IntN(1000)), p.protocol == model.UDP && g.IntN(4) == 0
				n.request("the client's packet", way, p)
				n.reply("the endpoint's packet", way, p)
			}
			if p.protocol == model.UDP {
				// With its own checksum for a payload, a datagram sums to zero, which UDP must send as 0xffff.
				p.payload, p.unsummed = make([]byte, 2), false
				p.payload = p.between(way.source, way.endpoint).transport()[6:8]
				n.request("a datagram that sums to zero", way, p)
			}
		})
		if !bypassed {
			t.Fatalf("a %s flow from %s went the long way", p.protocol, way.client)
		}
	}
}

func TestAPacketUnlikeItsProbeGoesTheLongWay(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	for name, change := range map[string]func(*packet){
		"more data":  func(p *packet) { p.payload = append(p.payload, 0) },
		"IP options": func(p *packet) { p.payload, p.extension = nil, 1 },
		"a FIN":      func(p *packet) { p.flags |= fin },
		"a reset":    func(p *packet) { p.flags |= rst },
	} {
		way, p := n.lasting(g, model.TCP)
		change(&p)
		if n.bypasses(func() { n.request(name, way, p) }) {
			t.Errorf("a segment with %s skipped netfilter", name)
		}
	}
}

func TestTheNextProbeFindsANewNeighbour(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	way, p := n.lasting(g, model.UDP)
	n.endpoints.far.HardwareAddr = net.HardwareAddr{2, 0, 0, 0, 0, 3}
	n.route(endpointNet, n.endpoints)
	n.setProbeAge(way, time.Second)
	n.request("the probe", way, p)
	n.setProbeAge(way, 0)
	if !n.bypasses(func() { n.request("the packet after it", way, p) }) {
		t.Error("the bypass did not resume")
	}
}

func TestConntrackKeepsAConnectionWhoseAcknowledgementsItMissed(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	way, p := n.lasting(g, model.TCP)
	n.setProbeAge(way, time.Second)
	p.seq += uint32(len(p.payload))
	n.request("new data, as a probe", way, p)
	entries, err := netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_UNSPEC)
	must(t, err)
	at := slices.IndexFunc(entries, func(e *netlink.ConntrackFlow) bool { return e.Forward.SrcPort == way.client.Port() })
	if at < 0 || entries[at].TimeOut < 23*3600 {
		t.Errorf("conntrack has %v, want an entry that lasts a day", entries)
	}
}
