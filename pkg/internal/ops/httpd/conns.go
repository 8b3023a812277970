package httpd

import (
	"container/list"
	"net"
	"net/http"
	"sync"
)

// maxConns bounds the descriptors that the clients of one pool can take from the relay.
const maxConns = 256

// conns makes room for a new connection by closing the one that has been idle for longest. Refusing the new one instead
// would let a few idle clients fail every probe.
type conns struct {
	// busy counts the connections, and the servers that may yet accept one.
	busy sync.WaitGroup

	mu sync.Mutex
	// order holds each net.Conn, the most recently active one last.
	order  *list.List
	places map[net.Conn]*list.Element
}

func newConns() *conns { return &conns{order: list.New(), places: map[net.Conn]*list.Element{}} }

func (c *conns) track(conn net.Conn, state http.ConnState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	place, known := c.places[conn]
	switch {
	case state == http.StateNew:
		c.places[conn] = c.order.PushBack(conn)
		c.busy.Add(1)
	case known && (state == http.StateClosed || state == http.StateHijacked):
		c.remove(place)
	case known:
		c.order.MoveToBack(place)
	}
	if c.order.Len() > maxConns {
		_ = c.remove(c.order.Front()).Close()
	}
}

func (c *conns) remove(place *list.Element) net.Conn {
	conn, _ := c.order.Remove(place).(net.Conn)
	delete(c.places, conn)
	c.busy.Done()
	return conn
}
