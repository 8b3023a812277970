package datapath

import (
	"maps"
	"math"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

type weights = map[netip.AddrPort]uint32

var balancedFrontend = netip.MustParseAddrPort("34.0.0.1:80")

// balance serves one direct port with these endpoints.
func (r *rig) balance(protocol model.Protocol, balancing model.Balancing, endpoints weights) model.PortID {
	name := model.ServiceName{Namespace: "test", Name: "balanced"}
	port := model.Port{
		Key: model.PortKey{Service: name, Protocol: protocol, Family: model.IPv4}, Balancing: balancing,
		Lane: model.Direct, Frontends: []model.Frontend{{Kind: model.ClusterIP, Addr: balancedFrontend}},
	}
	for _, addr := range slices.SortedFunc(maps.Keys(endpoints), netip.AddrPort.Compare) {
		port.Endpoints = append(port.Endpoints, model.Endpoint{
			Addr: addr, Ready: true, InCluster: true, Weight: uint16(endpoints[addr]),
		})
	}
	if failures := r.Apply([]*model.Service{{Name: name, Ports: []model.Port{port}}}); len(failures) > 0 {
		r.t.Fatal(failures)
	}
	return port.Key.ID()
}

func (g generator) endpoints(count int, choices ...uint32) weights {
	all := weights{}
	for len(all) < count {
		all[g.addrPort(model.IPv4, endpointNet)] = choices[g.IntN(len(choices))]
	}
	return all
}

func (r *rig) draw(port model.PortID, client netip.Addr) netip.AddrPort {
	endpoint, found := r.kernel.Draw(port, model.ClusterSet, client, netip.AddrPort{})
	if !found {
		r.t.Fatalf("no endpoint for %s", client)
	}
	return endpoint
}

var sourceHash = model.Balancing{Algorithm: model.SourceHash}

// Nodes of different releases must agree, so these values can never change.
func TestSourceHashIsStable(t *testing.T) {
	r, endpoints := newRig(t), weights{}
	for i := range 100 {
		endpoints[netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, 0, byte(i)}), 8080)] = 100 + uint32(i%3)*100
	}
	port := r.balance(model.TCP, sourceHash, endpoints)
	for client, want := range map[string]string{
		"192.0.2.1": "10.244.0.23:8080", "198.51.100.77": "10.244.0.17:8080", "2001:db8::1": "10.244.0.29:8080",
	} {
		if got := r.draw(port, netip.MustParseAddr(client)); got.String() != want {
			t.Errorf("%s goes to %s, want %s", client, got, want)
		}
	}
}

func TestSourceHashIsRendezvousHashing(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for _, size := range []int{1, 2, 31, 32, 33, 500} {
		for _, choices := range [][]uint32{{100}, {1, 100, 65535}, {100, 150}} {
			endpoints := g.endpoints(size, choices...)
			port, differ := r.balance(model.TCP, sourceHash, endpoints), 0
			for range 200 {
				client := g.addrPort(model.Families()[g.IntN(2)], clientNet).Addr()
				differ += count(r.draw(port, client) != rendezvous(client, endpoints))
			}
			// eBPF's logarithm is good to four digits, so a near tie may go the other way.
			if differ > 1 {
				t.Errorf("with %d endpoints of weights %v, eBPF and Go differ on %d of 200 clients", size, choices, differ)
			}
		}
	}
}

func TestSourceHashMovesOnlyTheClientsOfAnEndpointThatLeaves(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for _, size := range []int{10, 5000} {
		endpoints := g.endpoints(size, 100)
		port, before := r.balance(model.TCP, sourceHash, endpoints), map[netip.Addr]netip.AddrPort{}
		var leaving netip.AddrPort
		for range 5000 {
			client := g.addrPort(model.IPv4, clientNet).Addr()
			before[client] = r.draw(port, client)
			leaving = before[client]
		}
		delete(endpoints, leaving)
		r.balance(model.TCP, sourceHash, endpoints)
		moved := 0
		for client, was := range before {
			now := r.draw(port, client)
			moved += count(now != was)
			if (now != was) != (was == leaving) {
				t.Fatalf("%s went from %s to %s when %s left", client, was, now, leaving)
			}
		}
		if want := 5000 / float64(size); math.Abs(float64(moved)-want) > 4*math.Sqrt(want) {
			t.Errorf("one of %d endpoints had %d of 5,000 clients", size, moved)
		}
	}
}

func TestSharesFollowTheWeights(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for _, algorithm := range []model.Algorithm{model.Random, model.RoundRobin, model.SourceHash} {
		endpoints := g.endpoints(80, 10, 50, 300)
		port := r.balance(model.TCP, model.Balancing{Algorithm: algorithm}, endpoints)
		round := int(r.balancings.entries[uint64(port)].Lines[model.ClusterSet].Length)
		got, draws := map[netip.AddrPort]int{}, 30*round
		for range draws {
			got[r.draw(port, g.addrPort(model.IPv4, clientNet).Addr())]++
		}
		for endpoint, weight := range endpoints {
			want := 30 * float64(weight) / 10
			slack := 6 * math.Sqrt(want) * float64(count(algorithm != model.RoundRobin))
			if math.Abs(float64(got[endpoint])-want) > slack {
				t.Errorf("%s: weight %d got %d of %d flows, want %.0f", algorithm, weight, got[endpoint], draws, want)
			}
		}
	}
}

func TestNodesBeginRoundRobinAtDifferentPlaces(t *testing.T) {
	r, g := newRig(t), newGenerator()
	endpoints, firsts := g.endpoints(100, 100), map[netip.AddrPort]bool{}
	for range 10 {
		r.balance(model.TCP, model.Balancing{}, endpoints)
		firsts[r.draw(r.balance(model.TCP, model.Balancing{Algorithm: model.RoundRobin}, endpoints),
			balancedFrontend.Addr())] = true
	}
	if len(firsts) < 4 {
		t.Errorf("ten starts began at only %v", firsts)
	}
}

func TestSlowStartRisesFromATenth(t *testing.T) {
	r, g := newRig(t), newGenerator()
	// The kernel's clock begins at boot, so the ramp must be short enough to lie in the past.
	const ramp = 10 * time.Second
	for _, algorithm := range []model.Algorithm{model.Random, model.RoundRobin, model.SourceHash} {
		for age, share := range map[time.Duration]float64{0: 0.1, ramp / 2: 0.55, ramp: 1} {
			endpoints, balancing := g.endpoints(2, 100), model.Balancing{Algorithm: algorithm, SlowStart: ramp}
			port, addrs := r.balance(model.TCP, balancing, endpoints), slices.Collect(maps.Keys(endpoints))
			got := 0
			for i := range 4000 {
				if i%100 == 0 {
					r.setAge(port, addrs[0], ramp)
					r.setAge(port, addrs[1], age)
					r.balance(model.TCP, balancing, endpoints)
				}
				got += count(r.draw(port, g.addrPort(model.IPv4, clientNet).Addr()) == addrs[1])
			}
			want := 4000 * share / (1 + share)
			// A client that the new endpoint turns away goes to its second choice, and does not draw again.
			if algorithm == model.SourceHash {
				want = 4000 * share / 2
			}
			if math.Abs(float64(got)-want) > 6*math.Sqrt(want)+20 {
				t.Errorf("%s: after %v the new endpoint got %d of 4,000 flows, want %.0f", algorithm, age, got, want)
			}
		}
	}
}

func (r *rig) setAge(port model.PortID, addr netip.AddrPort, age time.Duration) {
	key := memberKey(port, model.Endpoint{Addr: addr})
	member := r.members.entries[key]
	member.Since = kernelTime() - uint64(age)
	must(r.t, r.members.write(key, member))
}

func (r *rig) totalLoad() (total int64) {
	must(r.t, each(r.maps, bpf.CMapLoads, func(_ uint32, count int64) { total += count }))
	return total
}

func TestLoadsFollowExpiryAndLostRecords(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.balance(model.UDP, model.Balancing{Algorithm: model.LeastConnection}, g.endpoints(3, 100))
	var ids []contract.FlowID
	for range 30 {
		way := route{client: g.addrPort(model.IPv4, clientNet), frontend: balancedFrontend}
		way.first = packet{protocol: model.UDP, from: way.client, to: way.frontend}
		r.expectVerdict("a first datagram", arriving, way.first.frame(), next)
		ids = append(ids, r.find(way).ID)
	}
	if total := r.totalLoad(); total != 30 {
		t.Fatalf("30 flows count as %d", total)
	}
	for i := range 5 {
		r.edit(ids[i], func(flow *bpf.CFlow) { flow.Dns = true })
		r.makeIdle(ids[i], 6*time.Second)
		must(t, r.maps[bpf.CMapFlowRecords].Delete(uint32(ids[5+i])))
	}
	s := sweeper{Datapath: r.Datapath, end: r.slots()}
	// The era is one byte, and must be able to wrap.
	for range 300 {
		must(t, s.sweep(t.Context()))
		if total := r.totalLoad(); total != 20 {
			t.Fatalf("after five flows expired and five records were lost, 20 flows count as %d", total)
		}
	}
}

func TestPagesStayRightThroughChanges(t *testing.T) {
	g, wanted := newGenerator(), weights{}
	var pages []bpf.CPageOfEndpoints
	for step := range 2000 {
		// The set grows and shrinks in waves.
		if addrs := slices.SortedFunc(maps.Keys(wanted), netip.AddrPort.Compare); len(addrs) > 0 &&
			g.IntN(10) < 2+step/250%2*7 {
			delete(wanted, addrs[g.IntN(len(addrs))])
		} else {
			maps.Copy(wanted, g.endpoints(1, 1, 2, 7))
		}
		old := pages
		pages = layPages(old, wanted)
		listed, changed := weights{}, 0
		for index, page := range pages {
			changed += count(index >= len(old) || page != old[index])
			for at := range page.Count {
				addr := fromEndpoint(page.Endpoints[at])
				listed[addr] += page.Weight
				if page.Seeds[at] != seedOf(addr) {
					t.Fatalf("step %d: %s has another's seed", step, addr)
				}
			}
		}
		if !maps.Equal(listed, wanted) || changed > 1 && len(old) <= 2*len(wanted) {
			t.Fatalf("step %d: %d pages changed, and they list %v, want %v", step, changed, listed, wanted)
		}
	}
}

func TestAPlainPortLeavesNoBalancingBehind(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.balance(model.TCP, sourceHash, g.endpoints(100, 1, 2))
	r.balance(model.TCP, model.Balancing{}, g.endpoints(100, 7))
	if len(r.balancings.entries)+len(r.pages.entries) > 0 {
		t.Errorf("%d balancings and %d pages remain", len(r.balancings.entries), len(r.pages.entries))
	}
}

// BenchmarkDraw measures one choice, with the control call around it. Subtract random/2 to see an algorithm's own cost.
func BenchmarkDraw(b *testing.B) {
	r, g := newRig(b), newGenerator()
	for _, algorithm := range []model.Algorithm{model.Random, model.RoundRobin, model.LeastConnection, model.SourceHash} {
		for name, endpoints := range map[string]weights{"2": g.endpoints(2, 1), "5000": g.endpoints(5000, 1),
			"5000-weighted": g.endpoints(5000, 1, 2)} {
			port := r.balance(model.TCP, model.Balancing{Algorithm: algorithm}, endpoints)
			b.Run(algorithm.String()+"/"+name, func(b *testing.B) {
				for i := uint32(0); b.Loop(); i++ {
					r.draw(port, netip.AddrFrom4([4]byte{clientNet, byte(i >> 16), byte(i >> 8), byte(i)}))
				}
			})
		}
	}
}
