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
	// These are the heads of two circular LRU lists, chosen by flow.brief. A head's next is the most recently used
	// flow.
	lasting, brief flow
	size           atomic.Int64
}

func (c *cache) init() {
	c.byClient, c.byEndpoint = map[path]*flow{}, map[path]*flow{}
	for _, head := range []*flow{&c.lasting, &c.brief} {
		head.previous, head.next = head, head
	}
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

// dropReturnPath removes f's entry for the path, unless a newer flow has taken the path over.
func (c *cache) dropReturnPath(f *flow, p path) {
	if c.byEndpoint[p] == f {
		delete(c.byEndpoint, p)
	}
}

func (c *cache) touch(f *flow) {
	c.unlink(f)
	c.link(f)
}

func (c *cache) list(brief bool) *flow {
	if brief {
		return &c.brief
	}
	return &c.lasting
}

// oldest returns the flow of that kind which has been silent for longest, or nil.
func (c *cache) oldest(brief bool) *flow {
	if head := c.list(brief); head.previous != head {
		return head.previous
	}
	return nil
}

func (c *cache) link(f *flow) {
	head := c.list(f.brief)
	f.previous, f.next = head, head.next
	f.previous.next, f.next.previous = f, f
}

func (c *cache) unlink(f *flow) {
	f.previous.next, f.next.previous = f.next, f.previous
	f.previous, f.next = nil, nil
}
