package datapath

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

func (r *rig) editService(id model.PortID, change func(*bpf.CService)) {
	var service bpf.CService
	must(r.t, r.maps[bpf.CMapServices].Lookup(uint64(id), &service))
	change(&service)
	must(r.t, r.maps[bpf.CMapServices].Put(uint64(id), &service))
}

// relayed starts so many flows within one second of the port's count, and returns how many of them the relay gets.
func (r *rig) relayed(g generator, way route, flows int) (relayed int) {
	for range flows {
		r.editService(way.port, func(s *bpf.CService) {
			// However slow the test, the second stays young.
			if s.BusyUntil != 0 {
				s.BusyUntil += kernelMilliseconds() - s.CountingSince
			}
			s.CountingSince = kernelMilliseconds()
		})
		got, err := r.try(arriving, way.fromAnother(g).first.frame())
		must(r.t, err)
		relayed += count(got.verdict == redirect)
	}
	return relayed
}

func TestAnAdaptivePortGoesDirectWhileItIsBusy(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.openRelay()
	for _, protocol := range []model.Protocol{model.TCP, model.UDP} {
		way := g.route(r, protocol, model.Relay)
		if relayed := r.relayed(g, way, 150); relayed != 150 {
			t.Fatalf("a port that is not adaptive had %d of 150 flows relayed", relayed)
		}
		r.editService(way.port, func(s *bpf.CService) { s.Adaptive = true })
		for second, c := range []struct{ flows, relayed int }{{60, 60}, {99, 99}, {150, 100}, {150, 0}, {60, 0}, {60, 60}} {
			if relayed := r.relayed(g, way, c.flows); relayed != c.relayed {
				t.Errorf("%s, second %d: %d of %d flows were relayed, want %d", protocol, second, relayed, c.flows,
					c.relayed)
			}
			r.editService(way.port, func(s *bpf.CService) {
				s.NewFlows = 0
				if s.BusyUntil != 0 {
					s.BusyUntil -= 1000
				}
			})
		}
	}
	if diverted := r.stats().Diverted["busy"]; diverted != 2*(50+150+60) {
		t.Errorf("%d flows were counted as busy", diverted)
	}
}

func TestABusyPortWithNoEndpointThatAnswersIsRelayed(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.openRelay()
	way := g.route(r, model.TCP, model.Relay)
	r.editService(way.port, func(s *bpf.CService) { s.Adaptive = true })
	r.relayed(g, way, 100)
	r.kernel.Avoid(way.port, way.endpoint, netip.Addr{}, time.Hour)
	if relayed := r.relayed(g, way, 10); relayed != 10 {
		t.Errorf("%d of 10 flows were relayed", relayed)
	}
}

func TestARelayThatIsBehindFinishesWhatItHasBegun(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	h := n.hold(g)
	n.kernel.SetBehind(true)
	h.dial(h.connection.route.endpoint, false)
	h.answer()
	must(t, n.kernel.Splice(h.id, &h.synAck))
	n.expect("the SYN-ACK", n.clients, h.endpoint.syn(syn|ack).routed())

	n.establish(g.route(n.rig, model.TCP, model.Relay))
	diverted, obstacle := n.stats().Diverted["relay-behind"], n.read().RelayObstacle()
	if diverted != 1 || obstacle != model.ReasonRelayBehind {
		t.Errorf("%d flows were counted, and the obstacle is %q", diverted, obstacle)
	}
	n.kernel.SetBehind(false)
	n.send(n.clients, g.connection(n.rig).first.frame())
	n.expectEvent(contract.Opened)
}

func TestTheToolsSeeEachTableThatTheDaemonWarnsOf(t *testing.T) {
	r := newRig(t)
	newGenerator().route(r, model.TCP, model.Relay)
	stats, err := r.read().Stats()
	must(t, err)
	for _, fill := range r.Fill() {
		if !slices.Contains(stats.Maps, fill) {
			t.Errorf("the daemon has %+v, and the tools %+v", fill, stats.Maps)
		}
	}
}
