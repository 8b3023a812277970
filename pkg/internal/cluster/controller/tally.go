package controller

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
)

// tally keeps running counts of what is served, so that a Status never walks the Services.
type tally struct {
	settings *translate.Settings

	services, ports, endpoints int
	lanes                      map[laneKey]int
	noLocal                    map[noLocalKey]int
	// dns is a reference count, since the IPv4 and IPv6 forms of a port give the same DNSPort.
	dns map[DNSPort]int
	// dnsList is dns in order, or nil after a change.
	dnsList []DNSPort
}

type laneKey struct {
	lane   model.Lane
	reason model.LaneReason
}

type noLocalKey struct {
	family model.Family
	policy string
}

const (
	internalPolicy = "internal"
	externalPolicy = "external"
)

func newTally(settings *translate.Settings) tally {
	return tally{settings: settings, lanes: map[laneKey]int{}, noLocal: map[noLocalKey]int{}, dns: map[DNSPort]int{}}
}

func (t *tally) replace(was, now *model.Service) {
	if was != nil {
		t.add(was, -1)
	}
	t.add(now, +1)
}

func (t *tally) add(service *model.Service, by int) {
	if len(service.Ports) > 0 {
		t.services += by
	}
	lanes := make([]laneKey, 0, 2)
	for i := range service.Ports {
		port := &service.Ports[i]
		t.addPort(port, by)
		if key := (laneKey{port.Lane, port.LaneReason}); !slices.Contains(lanes, key) {
			lanes = append(lanes, key)
			bump(t.lanes, key, by)
		}
	}
}

func (t *tally) addPort(port *model.Port, by int) {
	t.ports += by
	t.endpoints += by * len(port.Endpoints)
	if port.InternalLocal && lacksLocal(port) {
		bump(t.noLocal, noLocalKey{port.Key.Family, internalPolicy}, by)
	}
	if port.ExternalLocal && lacksLocal(port) {
		bump(t.noLocal, noLocalKey{port.Key.Family, externalPolicy}, by)
	}
	if t.settings.CarriesDNS(port) {
		matched := DNSPort{Port: port.Key.String(), Protocol: port.Key.Protocol.String(), Active: port.DNS}
		if !port.DNS {
			matched.Reason = port.LaneReason
		}
		bump(t.dns, matched, by)
		t.dnsList = nil
	}
}

func lacksLocal(port *model.Port) bool {
	return slices.ContainsFunc(port.Endpoints, func(e model.Endpoint) bool { return e.InCluster }) &&
		!slices.ContainsFunc(port.Endpoints, func(e model.Endpoint) bool { return e.InLocal })
}

func bump[K comparable](counts map[K]int, key K, by int) {
	counts[key] += by
	if counts[key] == 0 {
		delete(counts, key)
	}
}

func (t *tally) fill(status *Status) {
	status.Services, status.Ports, status.Endpoints = t.services, t.ports, t.endpoints
	status.Lanes = make([]LaneCount, 0, len(t.lanes))
	for key, count := range t.lanes {
		status.Lanes = append(status.Lanes, LaneCount{Lane: key.lane.String(), Reason: key.reason, Services: count})
	}
	slices.SortFunc(status.Lanes, func(a, b LaneCount) int {
		return cmp.Or(cmp.Compare(a.Lane, b.Lane), cmp.Compare(a.Reason, b.Reason))
	})
	for _, family := range model.Families() {
		for _, policy := range [...]string{internalPolicy, externalPolicy} {
			count := NoLocalCount{Family: family.String(), Policy: policy, Ports: t.noLocal[noLocalKey{family, policy}]}
			status.NoLocalEndpoints = append(status.NoLocalEndpoints, count)
		}
	}
	if t.dnsList == nil {
		t.dnsList = slices.AppendSeq([]DNSPort{}, maps.Keys(t.dns))
		slices.SortFunc(t.dnsList, func(a, b DNSPort) int {
			return cmp.Or(strings.Compare(a.Port, b.Port), strings.Compare(a.Protocol, b.Protocol))
		})
	}
	status.DNSPorts = t.dnsList
}
