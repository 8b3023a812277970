package datapath

import (
	"errors"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

const (
	// streakMemory is how long an endpoint counts as failing when nothing tries it again.
	streakMemory = 5 * time.Minute
	// failuresToAlarm tells a pattern from a lost SYN.
	failuresToAlarm = 3
)

// Health is what this node has seen of an endpoint's failures since it last accepted a flow.
type Health struct {
	// Failures is zero for an endpoint that is not failing. Cause is that of the latest, and Since the age of the first.
	Failures int
	Cause    contract.Cause
	Since    time.Duration
	// Avoided is true while all clients keep from the endpoint. AvoidedBy counts the single clients that do.
	Avoided   bool
	AvoidedBy int
}

// faults holds the maps of failing endpoints, which are small.
type faults struct {
	streaks map[bpf.CMemberKey]bpf.CStreak
	// avoidances is by the endpoint's number.
	avoidances map[uint32][]bpf.CAvoidance
	now        uint64
}

func readFaults(maps map[string]*ebpf.Map) (faults, error) {
	f := faults{streaks: map[bpf.CMemberKey]bpf.CStreak{}, avoidances: map[uint32][]bpf.CAvoidance{}, now: kernelTime()}
	return f, errors.Join(
		each(maps, bpf.CMapStreaks, func(key bpf.CMemberKey, streak bpf.CStreak) {
			if elapsed(streak.Last, f.now) < streakMemory {
				f.streaks[key] = streak
			}
		}),
		each(maps, bpf.CMapAvoidances, func(key bpf.CAvoidanceKey, avoidance bpf.CAvoidance) {
			f.avoidances[key.Number] = append(f.avoidances[key.Number], avoidance)
		}),
	)
}

func (f faults) health(key bpf.CMemberKey, member *bpf.CMember) Health {
	h := Health{Avoided: f.now < member.EjectedUntil}
	if streak, found := f.streaks[key]; found && streak.AnsweredAt == member.AnsweredAt {
		h.Failures, h.Cause, h.Since = int(streak.Count), causes[bpf.CCause(streak.Cause)], elapsed(streak.First, f.now)
	}
	for _, avoidance := range f.avoidances[member.Number] {
		if member.AvoidedBySome && avoidance.AnsweredAt == member.AnsweredAt && f.now < avoidance.Until {
			h.AvoidedBy++
		}
	}
	return h
}

// eachFailing visits the endpoints that are failing, without a walk through all members.
func (f faults) eachFailing(members *ebpf.Map, visit func(bpf.CMemberKey, Health)) {
	for key := range f.streaks {
		var member bpf.CMember
		if members.Lookup(&key, &member) != nil {
			continue
		}
		if health := f.health(key, &member); health.Failures > 0 {
			visit(key, health)
		}
	}
}

// Failing returns the endpoints that are failing, by port.
func (r *Reader) Failing() (map[model.PortID]map[netip.AddrPort]Health, error) {
	failing := map[model.PortID]map[netip.AddrPort]Health{}
	faults, err := readFaults(r.maps)
	faults.eachFailing(r.maps[bpf.CMapMembers], func(key bpf.CMemberKey, health Health) {
		port := model.PortID(key.PortId)
		if failing[port] == nil {
			failing[port] = map[netip.AddrPort]Health{}
		}
		failing[port][fromEndpoint(key.Endpoint)] = health
	})
	return failing, err
}

func (d *Datapath) countFailing() (failing int, err error) {
	faults, err := readFaults(d.collection.Maps)
	// The Writer replaces the map of members as it grows.
	d.mu.Lock()
	defer d.mu.Unlock()
	faults.eachFailing(d.maps[bpf.CMapMembers], func(_ bpf.CMemberKey, health Health) {
		if health.Failures >= failuresToAlarm {
			failing++
		}
	})
	return failing, err
}

// Slowest returns the port's endpoint whose handshakes have lately taken longest, if any was timed.
func (r *Reader) Slowest(port model.PortID) (slowest netip.AddrPort, took time.Duration) {
	var service bpf.CService
	if r.maps[bpf.CMapServices].Lookup(uint64(port), &service) != nil {
		return slowest, 0
	}
	for _, addr := range append(r.choices(uint64(port), &service, model.ClusterSet),
		r.choices(uint64(port), &service, model.LocalSet)...) {
		var member bpf.CMember
		// An endpoint that has just left has no entry, and so no time.
		_ = r.maps[bpf.CMapMembers].Lookup(&bpf.CMemberKey{PortId: uint64(port), Endpoint: toEndpoint(addr)}, &member)
		if mean := time.Duration(member.HandshakeUs) * time.Microsecond; mean > took {
			slowest, took = addr, mean
		}
	}
	return slowest, took
}
