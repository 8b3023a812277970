package nftables

import (
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
)

// firstPoolTag is the lowest of the priorities that stand for pools while an endpoint is drawn.
const firstPoolTag = 0xf5000010

// contents is what the table should hold.
type contents struct {
	families [2]*family
	// choices maps a position in a pool to an endpoint's tag. A pool that refuses has one entry: Refuse, at position 0.
	choices   *set[choice, uint32]
	protocols *set[model.Protocol, none]
	sets      []anySet

	frontends map[target]Frontend
	// hairpins holds the numbers of the endpoints that are counted in their family's hairpins.
	hairpins map[uint32]none
	pools    map[PoolID]pool
	freeTags []uint32

	policy, committedPolicy sourcePolicy
	// committed is false until the first commit. Before it, the contents may be only a part of what is wanted.
	committed bool
}

// pool keeps its tag while it has choices or a frontend names it.
type pool struct{ tag, size, frontends uint32 }

// sourcePolicy says which clients of a cluster IP are masqueraded.
type sourcePolicy struct {
	all  bool
	pods model.PodDetector
}

func (p sourcePolicy) equal(q sourcePolicy) bool {
	return p.all == q.all && p.pods.Bridge == q.pods.Bridge && p.pods.InterfacePrefix == q.pods.InterfacePrefix &&
		slices.Equal(p.pods.Ranges, q.pods.Ranges)
}

func serviceProtocols() []model.Protocol { return []model.Protocol{model.TCP, model.UDP, model.SCTP} }

func newContents() *contents {
	c := &contents{
		families:  [2]*family{newFamily(model.IPv4), newFamily(model.IPv6)},
		choices:   newMap("choices", choiceType(), priorityType()),
		protocols: newSet("protocols", protocolType()),
		frontends: map[target]Frontend{},
		hairpins:  map[uint32]none{},
		pools:     map[PoolID]pool{},
	}
	for _, protocol := range serviceProtocols() {
		c.protocols.put(protocol, none{})
	}
	c.sets = slices.Concat([]anySet{c.protocols, c.choices}, c.families[0].sets(), c.families[1].sets())
	return c
}

func (c *contents) familyOf(addr netip.Addr) *family {
	if model.FamilyOf(addr) == model.IPv4 {
		return c.families[0]
	}
	return c.families[1]
}

func (c *contents) setNode(node Node) {
	c.policy = sourcePolicy{all: node.MasqueradeAll, pods: node.Pods}
	c.policy.pods.Ranges = slices.Clone(node.Pods.Ranges)
	for _, f := range c.families {
		for addr := range f.nodePortAddresses.elements {
			f.nodePortAddresses.remove(addr)
		}
	}
	for _, addr := range node.NodePortAddresses {
		c.familyOf(addr).nodePortAddresses.put(addr.As16(), none{})
	}
}

func (c *contents) setEndpoint(number uint32, addr netip.AddrPort, hairpin bool) {
	c.deleteEndpoint(number)
	f, endpoint := c.familyOf(addr.Addr()), targetOf(0, addr)
	f.endpoints.put(EndpointTag|number, endpoint)
	if hairpin {
		c.hairpins[number] = none{}
		f.hairpins.acquire(endpoint.ip)
	}
}

func (c *contents) deleteEndpoint(number uint32) {
	for _, f := range c.families {
		endpoint, present := f.endpoints.elements[EndpointTag|number]
		if !present {
			continue
		}
		f.endpoints.remove(EndpointTag | number)
		if _, hairpin := c.hairpins[number]; hairpin {
			delete(c.hairpins, number)
			f.hairpins.release(endpoint.ip)
		}
	}
}

func (c *contents) setPool(id PoolID, numbers []uint32, refuse bool) {
	p := c.loadPool(id)
	size := uint32(len(numbers))
	if refuse {
		size = 1
	}
	for index := range size {
		priority := uint32(Refuse)
		if !refuse {
			priority = EndpointTag | numbers[index]
		}
		if key := (choice{p.tag, index}); c.choices.elements[key] != priority {
			c.choices.put(key, priority)
		}
	}
	for index := size; index < p.size; index++ {
		c.choices.remove(choice{p.tag, index})
	}
	p.size = size
	c.storePool(id, p)
}

// loadPool returns a pool, with a fresh tag if it is new. storePool must follow.
func (c *contents) loadPool(id PoolID) pool {
	if p, known := c.pools[id]; known {
		return p
	}
	if len(c.freeTags) == 0 {
		return pool{tag: firstPoolTag + uint32(len(c.pools))}
	}
	last := len(c.freeTags) - 1
	tag := c.freeTags[last]
	c.freeTags = c.freeTags[:last]
	return pool{tag: tag}
}

func (c *contents) storePool(id PoolID, p pool) {
	if p.size > 0 || p.frontends > 0 {
		c.pools[id] = p
		return
	}
	delete(c.pools, id)
	c.freeTags = append(c.freeTags, p.tag)
}

func (c *contents) setFrontend(protocol model.Protocol, addr netip.AddrPort, frontend Frontend) {
	f, key := c.familyOf(addr.Addr()), targetOf(protocol, addr)
	if old, present := c.frontends[key]; present && old == frontend {
		return
	}
	c.deleteFrontend(protocol, addr)
	c.frontends[key] = frontend
	members, pools := f.setsFor(frontend)
	members.put(key, none{})
	if frontend.Kind == model.ClusterIP {
		f.clusterIPs.acquire(key.ip)
	}
	if frontend.Pool != (PoolID{}) {
		p := c.loadPool(frontend.Pool)
		p.frontends++
		c.storePool(frontend.Pool, p)
		pools.put(key, p.tag)
	}
}

func (c *contents) deleteFrontend(protocol model.Protocol, addr netip.AddrPort) {
	f, key := c.familyOf(addr.Addr()), targetOf(protocol, addr)
	frontend, present := c.frontends[key]
	if !present {
		return
	}
	delete(c.frontends, key)
	members, pools := f.setsFor(frontend)
	members.remove(key)
	if frontend.Kind == model.ClusterIP {
		f.clusterIPs.release(key.ip)
	}
	if frontend.Pool != (PoolID{}) {
		p := c.loadPool(frontend.Pool)
		p.frontends--
		c.storePool(frontend.Pool, p)
		pools.remove(key)
	}
}

// settle makes the present contents the committed ones.
func (c *contents) settle() {
	for _, s := range c.sets {
		s.settle()
	}
	c.committedPolicy = c.policy
	c.committed = true
}

// fits reports whether the kernel's sets have room for the present contents.
func (c *contents) fits() bool {
	for _, s := range c.sets {
		if !s.fits() {
			return false
		}
	}
	return true
}

// changes returns the transaction that leads from the committed contents to the present ones.
func (c *contents) changes() *batch {
	b := newTransaction()
	for _, s := range c.sets {
		s.writeChanges(b)
	}
	if !c.policy.equal(c.committedPolicy) {
		changed := c.clusterSourceChain(c.policy)
		changed.flush(b)
		changed.writeRules(b)
	}
	return b
}

// write adds the committed contents to a table that has no rules, and no set whose name has this suffix.
func (c *contents) write(b *batch, suffix string) {
	for i, s := range c.sets {
		s.declare(b, uint32(i), suffix)
	}
	chains := c.chains()
	for _, chain := range chains {
		chain.declare(b)
	}
	for _, chain := range chains {
		chain.writeRules(b)
	}
	// The elements come last, because the kernel walks a whole map when a chain starts to use it.
	for _, s := range c.sets {
		s.writeElements(b)
	}
}
