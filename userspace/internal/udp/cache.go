package udp

import (
	"net/netip"
	"sync/atomic"

	"github.com/sluice-proxy/sluice/internal/contract"
)

// path is a datagram's source and destination.
type path struct{ from, to netip.AddrPort }

// back is the path of the datagrams that come from a route's peer.
func back(route *contract.Route) path { return path{route.To, route.From} }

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
	c.byClient[back(&f.Flow.ToClient)] = f
	c.byEndpoint[back(&f.Flow.ToEndpoint)] = f
	c.link(f)
	c.size.Add(1)
}

func (c *cache) holds(f *flow) bool { return f.next != nil }

func (c *cache) remove(f *flow) {
	delete(c.byClient, back(&f.Flow.ToClient))
	c.dropReturnPath(f, back(&f.Flow.ToEndpoint))
	for i := range f.branches {
		c.dropReturnPath(f, back(&f.branches[i].ToEndpoint))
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
