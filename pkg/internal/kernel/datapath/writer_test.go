package datapath

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	gocmp "github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

func numbered(third, fourth int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, byte(third), byte(fourth)}), 80)
}

// service draws from so few names and addresses that Services replace and contest each other.
func (g generator) service() *model.Service {
	number := g.IntN(6)
	s := &model.Service{Name: model.ServiceName{Namespace: "test", Name: fmt.Sprint(number)}}
	if g.IntN(8) == 0 {
		s.Foreign = []netip.Addr{numbered(0, number).Addr()}
	}
	for _, protocol := range []model.Protocol{model.TCP, model.UDP}[:g.IntN(3)] {
		port := model.Port{
			Key:        model.PortKey{Service: s.Name, Protocol: protocol, Family: model.IPv4},
			LaneReason: model.ReasonDefault,
			Frontends: []model.Frontend{
				{Kind: model.ClusterIP, Addr: numbered(0, number)},
				{Kind: model.ExternalIP, Addr: numbered(1, g.IntN(3))},
			},
			SourceRanges: []netip.Prefix{netip.PrefixFrom(numbered(3, 0).Addr(), 24+g.IntN(3))},
		}
		port.InternalLocal, port.ExternalLocal = g.IntN(3) == 0, g.IntN(3) == 0
		if g.IntN(4) == 0 {
			port.Affinity = time.Hour
		}
		for i := range g.IntN(13) {
			if g.IntN(2) == 0 {
				port.Endpoints = append(port.Endpoints, model.Endpoint{
					Addr: numbered(2, i), InCluster: g.IntN(4) > 0, InLocal: g.IntN(3) == 0, Elsewhere: g.IntN(2) == 0,
				})
			}
		}
		s.Ports = append(s.Ports, port)
	}
	return s
}

// expectServed compares the kernel's maps and table with the Services, and counts their entries for any that linger.
func (r *rig) expectServed(services map[string]*model.Service) {
	r.t.Helper()
	var want []Port
	taken, addresses, members, choices := map[bpf.CFrontendKey]bool{}, map[netip.Addr]bool{}, 0, 0
	for _, name := range slices.Sorted(maps.Keys(services)) {
		for _, addr := range services[name].Foreign {
			addresses[addr] = true
		}
		for _, port := range services[name].Ports {
			p := Port{
				ID: port.Key.ID(), Key: port.Key, LaneReason: port.LaneReason, Affinity: port.Affinity,
				Cluster: port.Members(model.ClusterSet), Local: port.Members(model.LocalSet),
				InternalLocal: port.InternalLocal, ExternalLocal: port.ExternalLocal,
				Members: map[netip.AddrPort]Member{},
			}
			for _, endpoint := range port.Endpoints {
				p.Members[endpoint.Addr] = Member{Weight: endpoint.Weight}
			}
			for _, frontend := range port.Frontends {
				if key := frontendKey(port.Key.Protocol, frontend.Addr); !taken[key] {
					taken[key], addresses[frontend.Addr.Addr()], p.Frontends = true, true, append(p.Frontends, frontend)
				}
			}
			want, members, choices = append(want, p), members+len(port.Endpoints), choices+len(p.Cluster)+len(p.Local)
		}
	}
	got, err := r.read().Ports()
	must(r.t, err)
	if diff := gocmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.EquateComparable(netip.AddrPort{})); diff != "" {
		r.t.Fatal(diff)
	}
	for name, want := range map[string]int{
		bpf.CMapMembers: members, bpf.CMapChoices: choices, bpf.CMapRanges: len(want),
		bpf.CMapFrontends: len(taken), bpf.CMapAddresses: len(addresses) + len(nodeAddrs),
	} {
		if got := r.countKeys(r.maps[name]); got != want {
			r.t.Fatalf("map %s has %d entries, want %d", name, got, want)
		}
	}
	r.expectTable(want)
}

func (r *rig) countKeys(m *ebpf.Map) (keys int) {
	var key, value []byte
	entries := m.Iterate()
	for entries.Next(&key, &value) {
		keys++
	}
	must(r.t, entries.Err())
	return keys
}

func (r *rig) apply(services ...*model.Service) {
	for _, failure := range r.Apply(services) {
		if !errors.Is(failure.Err, model.ErrUnservable) {
			r.t.Fatal(failure)
		}
	}
}

func TestTheMapsAndTheTableFollowAnyChanges(t *testing.T) {
	pinDir, g := newPinDir(t), newGenerator()
	services := map[string]*model.Service{}
	for range 4 {
		// Each new daemon finds that some Services changed while none ran.
		r := openRig(t, Options{PinDir: pinDir})
		for range 3 {
			s := g.service()
			services[s.Name.Name] = s
		}
		delete(services, fmt.Sprint(g.IntN(6)))
		r.apply(slices.Collect(maps.Values(services))...)
		must(t, r.Prune())
		_, err := r.Commit()
		must(t, err)
		for range 100 {
			r.expectServed(services)
			s := g.service()
			services[s.Name.Name] = s
			r.apply(s)
		}
	}
}

func sized(name string, first, endpoints int) *model.Service {
	s := &model.Service{Name: model.ServiceName{Name: name}}
	port := model.Port{Key: model.PortKey{Service: s.Name, Protocol: model.TCP, Family: model.IPv4}}
	for i := first; i < first+endpoints; i++ {
		addr := netip.AddrFrom4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)})
		port.Endpoints = append(port.Endpoints, model.Endpoint{Addr: netip.AddrPortFrom(addr, 80), InCluster: true})
	}
	s.Ports = []model.Port{port}
	return s
}

func TestOneEndpointChangesOneChoice(t *testing.T) {
	r := newRig(t)
	r.apply(sized("large", 0, 5000))
	before := maps.Clone(r.choices.entries)
	r.apply(sized("large", 1, 5000))
	maps.DeleteFunc(before, func(key bpf.CChoiceKey, old bpf.CEndpoint) bool { return r.choices.entries[key] == old })
	if len(before) != 1 {
		t.Errorf("%d entries changed", len(before))
	}
}

func TestAServiceThatDoesNotFitStopsNoOther(t *testing.T) {
	r := newRig(t)
	vast := sized("vast", 0, capacityOf(bpf.CMapMembers, r.maps[bpf.CMapMembers]))
	failures := r.Apply([]*model.Service{sized("first", 0, 10), vast, sized("last", 0, 10)})
	if len(failures) != 1 || failures[0].Service.Name != "vast" || !errors.Is(failures[0].Err, model.ErrUnservable) {
		t.Errorf("the failures are %v", failures)
	}
	if ports, err := r.read().Ports(); len(ports) != 2 || r.countKeys(r.maps[bpf.CMapMembers]) != 20 {
		t.Errorf("the maps hold %+v, %v", ports, err)
	}
}

func TestAServiceWithTooManySourceRangesAdmitsNoOneAndStopsNoOther(t *testing.T) {
	guarded := func(name string, ports, ranges int) *model.Service {
		service := &model.Service{Name: model.ServiceName{Namespace: "test", Name: name}}
		for i := range ports {
			port := model.Port{
				Key: model.PortKey{Service: service.Name, Name: fmt.Sprint(i), Protocol: model.TCP, Family: model.IPv4},
				Frontends: []model.Frontend{
					{
						Kind: model.LoadBalancer,
						Addr: netip.AddrPortFrom(netip.AddrFrom4([4]byte{34, 0, 0, name[0]}), uint16(1+i)),
					},
				},
				Endpoints: []model.Endpoint{{Addr: netip.MustParseAddrPort("33.0.0.1:80"), Ready: true, InCluster: true}},
			}
			for j := range ranges {
				port.SourceRanges = append(port.SourceRanges,
					netip.PrefixFrom(netip.AddrFrom4([4]byte{32, byte(j >> 8), byte(j)}), 24))
			}
			service.Ports = append(service.Ports, port)
		}
		return service
	}
	r := newRig(t)
	expect := func(service *model.Service, verdict string) {
		t.Helper()
		got, err := r.read().Explain(model.TCP, netip.MustParseAddr("32.0.0.1"), loopbackIndex,
			service.Ports[0].Frontends[0].Addr)
		if got.Verdict != verdict {
			t.Errorf("%s: %+v, %v; want %s", service.Name, got, err, verdict)
		}
	}
	modest, vast, other := guarded("vast", 100, 1), guarded("vast", 100, 2700), guarded("other", 1, 10)
	for _, version := range []*model.Service{modest, vast, modest} {
		failures := r.Apply([]*model.Service{version, other})
		expect(other, "direct")
		if version == modest {
			expect(modest, "direct")
			if len(failures) > 0 {
				t.Errorf("the failures are %v", failures)
			}
			continue
		}
		expect(vast, "drop")
		if len(failures) != 1 || failures[0].Service != vast.Name || !errors.Is(failures[0].Err, model.ErrUnservable) {
			t.Errorf("the failures are %v", failures)
		}
		if ranges := r.countKeys(r.maps[bpf.CMapRanges]); ranges != 10 {
			t.Errorf("the map holds %d ranges, want the other Service's 10", ranges)
		}
	}
}

func TestAFailedWriteIsMadeGoodByTheNextApply(t *testing.T) {
	r, g := newRig(t), newGenerator()
	services := map[string]*model.Service{}
	must(t, r.Prune())
	maps := []**ebpf.Map{
		&r.members.kernel, &r.choices.kernel, &r.services.kernel,
		&r.frontends.kernel, &r.addresses.kernel, &r.ranges.kernel,
	}
	failed := 0
	for range 300 {
		broken := maps[g.IntN(len(maps))]
		sound := *broken
		closed, err := sound.Clone()
		must(t, cmp.Or(err, closed.Close()))
		*broken = closed
		first := g.service()
		failed += len(r.Apply([]*model.Service{first}))
		*broken = sound

		second := g.service()
		for second.Name != first.Name {
			second = g.service()
		}
		services[second.Name.Name] = second
		r.apply(second)
		r.expectServed(services)
	}
	if failed == 0 {
		t.Error("no write failed")
	}
}
