package datapath

import (
	"net"
	"os"
	"regexp"
	"strconv"
	"testing"
	"time"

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
	sweeper := sweeper{Datapath: n.Datapath, end: n.slots(), sweeps: 1}
	must(n.t, sweeper.sweep(n.t.Context()))

	probe := way.first.with(ack)
	probe.seq, probe.ack, probe.payload = probe.seq+1, probe.seq+1, g.bytes(1000)
	n.request("the client's probe", way, probe)
	n.reply("the endpoint's probe", way, probe)
	n.edit(id, func(flow *bpf.CFlow) {
		for side := range flow.Hops {
			if flow.Hops[side].Until == 0 {
				n.t.Fatalf("the %s probe of side %d started no bypass", protocol, side)
			}
			flow.Hops[side].Until += uint64(time.Hour)
		}
	})
	return way, probe
}

func TestAReplayMakesThePacketThatNetfilterWould(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	for range 50 {
		way, p := n.lasting(g, []model.Protocol{model.TCP, model.UDP}[g.IntN(2)])
		bypassed := n.bypasses(func() {
			for range 10 {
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
	id := n.find(way.route).ID
	n.edit(id, func(flow *bpf.CFlow) { flow.Hops[clientSide].Until = 1 })
	n.request("the probe", way, p)
	n.edit(id, func(flow *bpf.CFlow) { flow.Hops[clientSide].Until += uint64(time.Hour) })
	if !n.bypasses(func() { n.request("the packet after it", way, p) }) {
		t.Error("the bypass did not resume")
	}
}
