package balance

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Port is one Service port and what the relay has learnt of its endpoints. It is
// safe for concurrent use. A nil or removed Port is one with no endpoints.
type Port struct {
	registry *Registry
	id       model.PortID
	spec     atomic.Pointer[model.Port]
	// slowHandshake is the longest of the recent handshakes, in nanoseconds. Each new one decays it by an eighth.
	slowHandshake atomic.Int64

	mu sync.Mutex
	// members is indexed by model.Set. It is built on first use, as most ports never see a flow.
	members *[3][]netip.AddrPort
	// isEven is true if each member of a set has the same chance. It is valid only while members is not nil.
	isEven  bool
	failing map[netip.AddrPort]*health
}

var noSpec model.Port

// Spec returns the port's present state. The pointer changes whenever that does.
func (p *Port) Spec() *model.Port {
	if p == nil {
		return &noSpec
	}
	return p.spec.Load()
}

// NoteHandshake records how long an endpoint took to accept a connection.
func (p *Port) NoteHandshake(took time.Duration) {
	if p != nil {
		p.slowHandshake.Store(max(int64(took), p.slowHandshake.Load()/8*7))
	}
}

// SlowHandshake returns how long a healthy endpoint of the port may take to accept a connection.
func (p *Port) SlowHandshake() time.Duration {
	if p == nil {
		return 0
	}
	return time.Duration(p.slowHandshake.Load())
}

func (p *Port) update(spec *model.Port) {
	p.mu.Lock()
	defer p.mu.Unlock()
	left := func(addr netip.AddrPort) bool {
		_, found := spec.Endpoint(addr)
		return !found
	}
	before := p.spec.Swap(spec)
	p.members = nil
	maps.DeleteFunc(p.failing, func(addr netip.AddrPort, _ *health) bool { return left(addr) })
	if before != nil && slices.ContainsFunc(before.Endpoints, func(e model.Endpoint) bool { return left(e.Addr) }) {
		p.registry.departures.Add(1)
	}
}

// Choice is an endpoint to try.
type Choice struct {
	Endpoint netip.AddrPort
	// Last is true when no endpoint as promising is left to try after this one.
	Last bool
	// Pinned is true if affinity had tied the client to the endpoint already.
	Pinned bool
}

// Pick chooses a member of the set that has not been tried, and pins the client
// to it if the port has affinity. The spare endpoints come after the set's own, and skipped ones after all others.
func (p *Port) Pick(set model.Set, client netip.Addr, tried []netip.AddrPort, now time.Time) (Choice, bool) {
	return p.pick(candidates{port: p, set: set, client: client, tried: tried, now: now}, false)
}

// PickLast is Pick for a connection's last retry. It takes a spare endpoint if there is one, since the set's own have
// failed so far, and there may be more of them than a connection has attempts.
func (p *Port) PickLast(set model.Set, client netip.Addr, tried []netip.AddrPort, now time.Time) (Choice, bool) {
	choice, found := p.pick(candidates{port: p, set: set, client: client, tried: tried, now: now}, len(tried) > 0)
	choice.Last = true
	return choice, found
}

func (p *Port) pick(own candidates, sparesFirst bool) (Choice, bool) {
	if p == nil {
		return Choice{}, false
	}
	// The lock also makes a new client's parallel connections agree on one pin.
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listMembers()
	own.members = p.members[own.set]
	field, left := own.best(sparesFirst)
	if left == 0 {
		return Choice{}, false
	}
	choice := Choice{Last: left == 1}
	if p.Spec().Affinity > 0 {
		choice.Endpoint, choice.Pinned = p.pickPinned(own, field)
		choice.Last = choice.Last && field.has(choice.Endpoint)
	} else {
		choice.Endpoint = field.draw()
	}
	p.beginTrial(choice.Endpoint, own.client, own.now)
	return choice, true
}

func (p *Port) listMembers() {
	if p.members != nil {
		return
	}
	spec := p.Spec()
	p.members = new([3][]netip.AddrPort)
	for _, set := range model.Sets() {
		p.members[set] = spec.Members(set)
	}
	p.isEven = spec.Balancing.Algorithm == model.Random && spec.Balancing.SlowStart == 0 && !spec.IsWeighted()
}

// pickPinned returns the client's pinned endpoint if the pin holds, and otherwise pins one of the field.
func (p *Port) pickPinned(own, field candidates) (endpoint netip.AddrPort, pinned bool) {
	endpoint, pinned = p.registry.kernel.Pinned(p.id, own.client)
	if !pinned || !field.has(endpoint) && !own.keepsPin(endpoint) {
		endpoint, pinned = field.draw(), false
	}
	if err := p.registry.kernel.Pin(p.id, own.client, endpoint); err != nil {
		p.registry.log.Warn("client affinity is not recorded", "service", p.Spec().Key.String(), "client", own.client,
			"error", err)
	}
	return endpoint, pinned
}

// candidates are the endpoints that one pick may return.
type candidates struct {
	port           *Port
	set            model.Set
	members, tried []netip.AddrPort
	client         netip.Addr
	now            time.Time
	admitSkipped   bool
}

// spares returns the endpoints to which the set's flows may spill.
func (c candidates) spares() candidates {
	c.members = nil
	if c.set == model.ClusterSet {
		c.members = c.port.members[model.SpareSet]
	}
	c.set = model.SpareSet
	return c
}

// best returns the most promising endpoints of the set or its spares, and a count of those left to try. The count only
// tells none, one and several apart, and includes skipped endpoints only if no others are left.
func (c candidates) best(sparesFirst bool) (candidates, int) {
	for _, c.admitSkipped = range [...]bool{false, true} {
		first, second := c, c.spares()
		if sparesFirst {
			first, second = second, first
		}
		ofFirst, ofSecond := first.countUpToTwo(), second.countUpToTwo()
		if ofFirst > 0 {
			return first, ofFirst + ofSecond
		}
		if ofSecond > 0 {
			return second, ofSecond
		}
	}
	return c, 0
}

// keepsPin reports whether a new flow follows its client's pin to an endpoint that is not among the most promising: a
// spare to which the client has spilled, or an endpoint that has failed only other clients.
func (c candidates) keepsPin(endpoint netip.AddrPort) bool {
	c.admitSkipped = true
	return len(c.tried) == 0 && (c.has(endpoint) || c.spares().has(endpoint)) &&
		!c.port.failing[endpoint].skippedForItself(c.client, c.now)
}

func (c candidates) admits(member netip.AddrPort) bool {
	return !slices.Contains(c.tried, member) && (c.admitSkipped || !c.port.failing[member].skipped(c.client, c.now))
}

func (c candidates) has(addr netip.AddrPort) bool {
	_, member := slices.BinarySearchFunc(c.members, addr, netip.AddrPort.Compare)
	return member && c.admits(addr)
}

func (c candidates) countUpToTwo() int {
	count := 0
	for i := 0; i < len(c.members) && count < 2; i++ {
		if c.admits(c.members[i]) {
			count++
		}
	}
	return count
}

// draw returns one of the candidates. There must be one.
func (c candidates) draw() netip.AddrPort {
	if c.port.isEven {
		return c.drawEvenly()
	}
	var failed netip.AddrPort
	if len(c.tried) > 0 {
		failed = c.tried[len(c.tried)-1]
	}
	// eBPF may draw an endpoint that is no candidate: it is told only of the flow's last failure, and its maps are
	// updated just after the relay's. So draw a few times, and then fall back to an even choice.
	for range 4 {
		drawn, found := c.port.registry.kernel.Draw(c.port.id, c.set, c.client, failed)
		if found && c.has(drawn) {
			return drawn
		}
	}
	return c.drawEvenly()
}

// drawEvenly returns each candidate with the same probability.
func (c candidates) drawEvenly() netip.AddrPort {
	// A few random tries nearly always find a candidate, which saves scanning all of a large Service's endpoints.
	for range 4 {
		if member := c.members[rand.IntN(len(c.members))]; c.admits(member) {
			return member
		}
	}
	var drawn netip.AddrPort
	seen := 0
	for _, member := range c.members {
		if c.admits(member) {
			seen++
			if rand.IntN(seen) == 0 {
				drawn = member
			}
		}
	}
	return drawn
}
