package translate

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// candidate is an endpoint of a slice, with the port that the slice gives it.
type candidate struct {
	*object.Endpoint
	port, weight uint16
	// order is the candidate's place in the slices, and settles the last ties.
	order int32
}

// isUsable reports whether the endpoint may get new flows. One of weight 0 keeps its flows, but gets no more.
func (c candidate) isUsable() bool { return c.Ready && c.weight > 0 }

// endpoints returns a port's endpoints from the slices, each marked with the sets that it is in: Cluster, Local and
// Spare.
func (v *View) endpoints(key model.PortKey, from []*object.Slice) []model.Endpoint {
	all := candidates(key, from)
	if len(all) == 0 {
		return nil
	}
	anyReady := slices.ContainsFunc(all, candidate.isUsable)
	anyReadyHere := slices.ContainsFunc(all, func(c candidate) bool { return c.isUsable() && c.Runs == object.Here })
	preferred := v.hintFilter(all)
	endpoints := make([]model.Endpoint, len(all))
	for i, c := range all {
		// An endpoint that is shutting down serves only when its set has no other.
		lastResort := c.Serving && c.Terminating && c.weight > 0
		endpoints[i] = model.Endpoint{
			Addr:        netip.AddrPortFrom(c.Addr, c.port),
			Ready:       c.Ready,
			Serving:     c.Serving,
			Terminating: c.Terminating,
			OnNode:      c.Runs == object.Here,
			Elsewhere:   c.Runs == object.Elsewhere,
			InCluster:   c.isUsable() && preferred(c) || !anyReady && lastResort,
			InLocal:     c.Runs == object.Here && (c.isUsable() || !anyReadyHere && lastResort),
			InSpare:     c.isUsable() && !preferred(c),
			Weight:      c.weight,
			Owner:       c.Owner,
		}
	}
	return endpoints
}

// candidates returns the port's endpoints in order, with one copy of each.
func candidates(key model.PortKey, from []*object.Slice) []candidate {
	var all []candidate
	for _, slice := range from {
		for _, port := range slice.Ports {
			if slice.Family != key.Family || port.Name != key.Name || port.Protocol != key.Protocol {
				continue
			}
			weight, _ := readWeight(slice)
			all = slices.Grow(all, len(slice.Endpoints))
			for i := range slice.Endpoints {
				all = append(all, candidate{
					Endpoint: &slice.Endpoints[i], port: port.Port, weight: weight, order: int32(len(all)),
				})
			}
		}
	}
	slices.SortFunc(all, func(a, b candidate) int {
		if order := a.Addr.Compare(b.Addr); order != 0 {
			return order
		}
		return cmp.Or(cmp.Compare(a.port, b.port), cmp.Compare(b.merit(), a.merit()), cmp.Compare(a.order, b.order))
	})
	same := func(a, b candidate) bool { return a.Addr == b.Addr && a.port == b.port }
	// The first copy is kept. It takes a weight from another, since a canary's pod may also match the Service's selector.
	for i := len(all) - 1; i > 0; i-- {
		if same(all[i-1], all[i]) && all[i-1].weight == model.DefaultWeight {
			all[i-1].weight = all[i].weight
		}
	}
	return slices.CompactFunc(all, same)
}

// merit ranks the entries that slices have for one address and port. One that is not terminating wins, because it is a
// new pod that has reused the terminating pod's address.
func (c candidate) merit() int {
	merit := 0
	for _, good := range [...]bool{!c.Terminating, c.Runs == object.Here, c.Ready, c.Serving} {
		merit *= 2
		if good {
			merit++
		}
	}
	return merit
}

// hintFilter returns the test that ready endpoints must pass to be in the
// cluster set. A kind of hint counts only if every ready endpoint has one and
// at least one of them is meant for this node.
func (v *View) hintFilter(all []candidate) func(candidate) bool {
	forNode := func(c candidate) bool { return c.ForNodes == object.Here }
	if hintsApply(all, func(c candidate) bool { return c.ForNodes != object.Unstated }, forNode) {
		return forNode
	}
	forZone := func(c candidate) bool { return slices.Contains(c.ForZones, v.zone) }
	if hintsApply(all, func(c candidate) bool { return len(c.ForZones) > 0 }, forZone) {
		return forZone
	}
	return func(candidate) bool { return true }
}

func hintsApply(all []candidate, hinted, meant func(candidate) bool) bool {
	found := false
	for _, c := range all {
		if !c.isUsable() {
			continue
		}
		if !hinted(c) {
			return false
		}
		found = found || meant(c)
	}
	return found
}
