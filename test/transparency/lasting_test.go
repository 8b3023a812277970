package transparency

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

const (
	// lasting is longer than a flow must be busy to get the bypass.
	lasting = 4500 * time.Millisecond
	// beat is the pause between the messages of a busy flow.
	beat = 20 * time.Millisecond
)

// Lasting flows may bypass netfilter and routing, but only to do the same as those would.
func TestLastingFlows(t *testing.T) {
	t.Parallel()
	settings := slices.Clone(bothLanes)
	for _, s := range bothLanes {
		settings = append(settings, setting{s.name + "-no-bypass", append(slices.Clone(s.flags), "--bypass=false")})
	}
	together(t, settings, []scenario{
		{"ANewRuleStopsThem", aNewRuleStopsOpenFlows},
		{"AMarkKeepsThemInATunnel", aMarkKeepsFlowsInATunnel},
		{"ForwardSeesEveryPacketUnlessBypassed", forwardSeesEveryPacketUnlessBypassed},
	})
}

// The rule turns the bypass off for its whole node, so the scenario cannot share one with others.
func TestARuleThatReadsThePayloadSeesEveryPacket(t *testing.T) {
	t.Parallel()
	together(t, bothLanes, []scenario{{"OfLastingFlows", func(t *testing.T, w *world) {
		const roundTrips = 100
		endpoint := w.Node2.AddPod(t, "inspected")
		service := w.Service("inspected", endpoint.Serve(t, serverPort))
		w.publish(t, service)
		flows := keepBusy(t, between(w.pod.Host, service.ClusterIP))
		counter := addTable(t, w.node.Host, chain("filter forward 0",
			both("$ip daddr %s @ih,0,8 != 0xff counter", endpoint.Addresses)))
		echoes := func() (sum uint64) {
			for _, flow := range flows {
				sum += flow.echoed.Load()
			}
			return sum
		}
		lab.Eventually(t, "the rule to see a request for each echo", func() error {
			seenBefore, echoesBefore := counter.packets(t), echoes()
			lab.Eventually(t, "the flows to talk", func() error {
				if got := echoes() - echoesBefore; got < roundTrips {
					return fmt.Errorf("%d echoes", got)
				}
				return nil
			})
			// Each flow may have had one request on its way at the first reading.
			want := int(echoes()-echoesBefore) - len(flows)
			if seen := counter.packets(t) - seenBefore; seen < want {
				return fmt.Errorf("it saw %d of %d", seen, want)
			}
			return nil
		})
	}}})
}

func aNewRuleStopsOpenFlows(t *testing.T, w *world) {
	// The bypass sends a packet the long way each second, by the kernel's clock, however busy the machine is.
	const grace = 2 * time.Second
	endpoint := w.Node2.AddPod(t, "banned-later")
	service := w.Service("banned-later", endpoint.Serve(t, serverPort)).WithNodePort()
	w.publish(t, service)
	flows := keepBusy(t, w.everyClient(service))

	rule := both("$ip daddr %s drop", endpoint.Addresses)
	addTable(t, w.node.Host, chain("filter forward 0", rule), chain("filter output 0", rule))
	time.Sleep(grace)
	sentInTime := map[*busyFlow]uint64{}
	for _, flow := range flows {
		sentInTime[flow] = flow.sent.Load()
	}
	time.Sleep(silence)
	for flow, last := range sentInTime {
		if flow.echoed.Load() > last {
			t.Errorf("%s: it still talks %v after the rule was added", flow.path, grace)
		}
	}
}

// Talos's KubeSpan marks packets for other nodes' pods, and a routing rule sends those into WireGuard. A second veth
// between the nodes stands for that tunnel.
func aMarkKeepsFlowsInATunnel(t *testing.T, w *world) {
	const tunnel, tunnelTable = "tunnel0", 180
	near, far := spareNetwork.Nth(1), spareNetwork.Nth(2)
	client, endpoint := w.node.AddPod(t, "tunnelled-client"), w.Node2.AddPod(t, "tunnelled")
	lab.Must(t, netlab.Connect(
		netlab.End{In: w.node.Namespace, Name: tunnel, Addresses: within(spareNetwork, near)},
		netlab.End{In: w.Node2.Namespace, Name: tunnel, Addresses: within(spareNetwork, far)}, 0))
	for _, family := range lab.Families {
		lab.Must(t, w.node.SetRoutes(
			netlab.Route{To: netlab.Everywhere(far.IP(family)), Via: far.IP(family), Table: tunnelTable}))
		lab.Must(t, w.Node2.SetRoutes(netlab.Route{To: netlab.Only(client.IP(family)), Via: near.IP(family)}))
		rule := fmt.Sprint("priority 32500 fwmark 0x40/0x60 lookup ", tunnelTable)
		addRoutingRule(t, w.node.Host, far.IP(family), rule)
	}
	mark := both("$ip daddr %s meta mark set meta mark | 0x40", endpoint.Addresses)
	addTable(t, w.node.Host, chain("filter prerouting 0", mark), chain("route output 0", mark))
	arrivals := func(link string) table {
		count := both("iifname "+link+" $ip daddr %s counter", endpoint.Addresses)
		return addTable(t, w.Node2.Host, chain("filter prerouting 0", count))
	}
	inside, outside := arrivals(tunnel), arrivals(lab.Uplink)
	service := w.Service("tunnelled", endpoint.Serve(t, serverPort)).WithNodePort()
	w.publish(t, service)

	flows := keepBusy(t, slices.Concat(
		between(client.Host, service.ClusterIP),
		between(w.Outside, w.nodePort(service)),
		between(w.node.Host, service.ClusterIP)))
	time.Sleep(silence)
	awaitEchoes(t, flows)
	leaked, tunnelled := outside.packets(t), inside.packets(t)
	if leaked > 0 || tunnelled == 0 {
		t.Errorf("%d of %d packets left outside the tunnel", leaked, leaked+tunnelled)
	}
}

func forwardSeesEveryPacketUnlessBypassed(t *testing.T, w *world) {
	const roundTrips = 200
	endpoint := w.Node2.AddPod(t, "counted")
	service := w.Service("counted", endpoint.Serve(t, serverPort))
	w.publish(t, service)
	counter := addTable(t, w.node.Host, chain("filter forward 0",
		both("$ip daddr %s counter", endpoint.Addresses), both("$ip saddr %s counter", endpoint.Addresses)))
	var conns []*lab.Conn
	for _, p := range between(w.pod.Host, service.ClusterIP) {
		conn, _ := p.from.Open(t, p.protocol, p.to)
		conns = append(conns, conn)
	}
	talk := func(roundTrips int, pause time.Duration) {
		for range roundTrips {
			time.Sleep(pause)
			for _, conn := range conns {
				_, err := conn.Ask()
				lab.Must(t, err)
			}
		}
	}
	talk(int(lasting/beat), beat)

	// Each round trip takes at least two packets.
	sent := 2 * roundTrips * len(conns)
	measure := func() int {
		before := counter.packets(t)
		talk(roundTrips, 0)
		return counter.packets(t) - before
	}
	if control || slices.Contains(w.flags, "--bypass=false") {
		seen := measure()
		if seen < sent {
			t.Errorf("FORWARD saw %d of %d packets", seen, sent)
		}
		return
	}
	// The bound is less than one direction of one flow sends.
	lab.Eventually(t, "every flow to bypass FORWARD", func() error {
		seen := measure()
		if seen > roundTrips/2 {
			return fmt.Errorf("it saw %d of %d packets", seen, sent)
		}
		return nil
	})
}

// A busyFlow sends numbered messages to an echo server without waiting for answers, so a lost packet does not stop it.
type busyFlow struct {
	path path
	// These are the numbers of the last message that was sent, and of the last that came back.
	sent, echoed atomic.Uint64
}

// keepBusy starts a busy flow on each path, which goes on until t ends. It returns once they are lasting flows.
func keepBusy(t *testing.T, all paths) []*busyFlow {
	t.Helper()
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	var flows []*busyFlow
	for _, p := range all {
		conn, _ := p.from.Open(t, p.protocol, p.to)
		lab.Must(t, conn.SetDeadline(time.Time{}))
		flow := &busyFlow{path: p}
		flows = append(flows, flow)
		running.Go(func() {
			for t.Context().Err() == nil {
				// A write fails once OUTPUT drops the flow.
				_, _ = conn.Write(binary.BigEndian.AppendUint64(nil, flow.sent.Add(1)))
				time.Sleep(beat)
			}
		})
		running.Go(func() { flow.readEchoes(conn) })
	}
	time.Sleep(lasting)
	awaitEchoes(t, flows)
	return flows
}

func (f *busyFlow) readEchoes(conn io.Reader) {
	message := make([]byte, 8)
	for {
		_, err := io.ReadFull(conn, message)
		if err != nil {
			return
		}
		f.echoed.Store(binary.BigEndian.Uint64(message))
	}
}

// awaitEchoes waits until each flow has had an answer to a message that it has yet to send.
func awaitEchoes(t *testing.T, flows []*busyFlow) {
	t.Helper()
	for _, flow := range flows {
		last := flow.sent.Load()
		lab.Eventually(t, "an echo on "+flow.path.String(), func() error {
			if flow.echoed.Load() <= last {
				return errors.New("none came")
			}
			return nil
		})
	}
}
