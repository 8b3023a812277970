package udp

import (
	"net/netip"
	"sync/atomic"
)

// path is a datagram's source and destination.
type path struct{ from, to netip.AddrPort }

// cache finds a flow by a datagram from either side, and knows which has been
// silent for longest.
type cache struct {
	byClient, byEndpoint map[path]*flow
	// ring is the head of a circular list: its next is the most recently used.
	ring flow
	size atomic.Int64
}

func (c *cache) init() {
	c.byClient, c.byEndpoint = map[path]*flow{}, map[path]*flow{}
	c.ring.previous, c.ring.next = &c.ring, &c.ring
}

func (c *cache) add(f *flow) {
	c.byClient[path{f.Client, f.Frontend}] = f
	c.byEndpoint[path{f.Endpoint, f.Source}] = f
	c.link(f)
	c.size.Add(1)
}

func (c *cache) holds(f *flow) bool { return f.next != nil }

func (c *cache) remove(f *flow) {
	delete(c.byClient, path{f.Client, f.Frontend})
	c.dropReturnPath(f, path{f.Endpoint, f.Source})
	for _, branch := range f.branches {
		c.dropReturnPath(f, path{branch.Endpoint, branch.Source})
	}
	c.unlink(f)
	c.size.Add(-1)
}

// dropReturnPath leaves a path that has passed to a newer flow.
func (c *cache) dropReturnPath(f *flow, p path) {
	if c.byEndpoint[p] == f {
		delete(c.byEndpoint, p)
	}
}

func (c *cache) touch(f *flow) {
	c.unlink(f)
	c.link(f)
}

// oldest returns nil if the cache is empty.
func (c *cache) oldest() *flow {
	if c.ring.previous == &c.ring {
		return nil
	}
	return c.ring.previous
}

func (c *cache) link(f *flow) {
	f.previous, f.next = &c.ring, c.ring.next
	f.previous.next, f.next.previous = f, f
}

func (c *cache) unlink(f *flow) {
	f.previous.next, f.next.previous = f.next, f.previous
	f.previous, f.next = nil, nil
}
