package datapath

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// Ports returns every Service port, sorted by name.
func (r *Reader) Ports() ([]Port, error) {
	byID := map[uint64]*Port{}
	faults, err := readFaults(r.maps)
	err = errors.Join(err,
		each(r.maps, bpf.CMapServices, func(id uint64, service bpf.CService) { byID[id] = r.describePort(id, &service) }),
		each(r.maps, bpf.CMapFrontends, func(key bpf.CFrontendKey, frontend bpf.CFrontend) {
			if port := byID[frontend.PortId]; port != nil {
				addr := netip.AddrPortFrom(fromAddress(key.Address), key.Port)
				port.Frontends = append(port.Frontends, model.Frontend{Kind: model.FrontendKind(frontend.Kind), Addr: addr})
			}
		}),
		each(r.maps, bpf.CMapMembers, func(key bpf.CMemberKey, member bpf.CMember) {
			if port := byID[key.PortId]; port != nil {
				port.addMember(fromEndpoint(key.Endpoint), &member, faults.health(key, &member))
			}
		}),
	)
	ports := make([]Port, 0, len(byID))
	for _, port := range byID {
		slices.SortFunc(port.Spare, netip.AddrPort.Compare)
		slices.SortFunc(port.Frontends, func(a, b model.Frontend) int {
			return cmp.Or(cmp.Compare(a.Kind, b.Kind), a.Addr.Compare(b.Addr))
		})
		ports = append(ports, *port)
	}
	slices.SortFunc(ports, func(a, b Port) int {
		return cmp.Or(cmp.Compare(a.Key.String(), b.Key.String()), cmp.Compare(a.Key.Protocol, b.Key.Protocol),
			cmp.Compare(a.Key.Family, b.Key.Family))
	})
	return ports, err
}

func (r *Reader) describePort(id uint64, service *bpf.CService) *Port {
	port := &Port{
		ID: model.PortID(id), Key: model.PortKey{
			Protocol: model.Protocol(service.Protocol), Family: model.Family(service.Family),
		},
		Cluster: r.choices(id, service, model.ClusterSet), Local: r.choices(id, service, model.LocalSet),
		InternalLocal: service.InternalLocal, ExternalLocal: service.ExternalLocal,
		Affinity: time.Duration(service.AffinitySeconds) * time.Second, Lane: model.Lane(count(service.Direct)),
		Members: map[netip.AddrPort]Member{}, Balancing: r.balancing(id, service),
	}
	if int(service.LaneReason) < len(laneReasons) {
		port.LaneReason = laneReasons[service.LaneReason]
	}
	// This is eBPF's is_busy. The clock is unsigned, so for a BusyUntil in the past the difference wraps to a large
	// value.
	const longestBusy = 2000
	if service.Adaptive && !service.Direct && service.BusyUntil-kernelMilliseconds()-1 < longestBusy {
		port.Lane, port.LaneReason = model.Direct, model.ReasonBusy
	}
	var name string
	name, port.Key.Name, _ = strings.Cut(nameOf(service), ":")
	port.Key.Service.Namespace, port.Key.Service.Name, _ = strings.Cut(name, "/")
	return port
}

func (p *Port) addMember(addr netip.AddrPort, member *bpf.CMember, health Health) {
	now := kernelTime()
	p.Members[addr] = Member{
		Weight: member.Weight, Health: health,
		Warming: max(p.Balancing.SlowStart-elapsed(member.Since, now), 0),
	}
	if member.Spare {
		p.Spare = append(p.Spare, addr)
	}
}

func (r *Reader) balancing(id uint64, service *bpf.CService) Balancing {
	var entry bpf.CBalancing
	if !service.HasBalancing || r.maps[bpf.CMapBalancings].Lookup(id, &entry) != nil {
		return Balancing{}
	}
	return Balancing{
		Algorithm: model.Algorithm(entry.Algorithm), SlowStart: time.Duration(entry.SlowStart),
		Holds: entry.Holds, Proxy: model.ProxyVersion(entry.ProxyVersion),
	}
}

func (r *Reader) choices(id uint64, service *bpf.CService, set model.Set) []netip.AddrPort {
	var endpoints []netip.AddrPort
	for index := range service.SetSize[set] {
		var endpoint bpf.CEndpoint
		if r.maps[bpf.CMapChoices].Lookup(new(choiceKey(model.PortID(id), set, index)), &endpoint) == nil {
			endpoints = append(endpoints, fromEndpoint(endpoint))
		}
	}
	slices.SortFunc(endpoints, netip.AddrPort.Compare)
	return endpoints
}
