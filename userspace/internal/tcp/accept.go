package tcp

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

const (
	// acceptPause is the rest from a listener whose connections cannot be taken.
	acceptPause = 10 * time.Millisecond
	// imbalance is how many more connections than another a worker will keep.
	// Passing one on costs a wake-up, which a lightly loaded relay is spared.
	imbalance = 8
)

func (w *worker) watchListener(listener sock.FD) error {
	return w.loop.Watch(listener, unix.EPOLLIN|unix.EPOLLEXCLUSIVE, poll.HandlerFunc(func(uint32) {
		// An accept that finds nothing is as costly as one that succeeds. So a quiet
		// loop takes one and lets epoll tell of the next, and a busy one takes more.
		for range 1 + w.loop.Load()/4 {
			if !w.accept(listener) {
				return
			}
		}
	}))
}

// accept takes one connection, and reports whether there may be another.
func (w *worker) accept(listener sock.FD) bool {
	fits, wait := w.quota.room(w.loop.Now())
	if wait {
		w.pauseAccepting()
		return false
	}
	fd, client, err := listener.Accept()
	switch {
	case err == nil:
		w.admit(fd, client, fits)
		return true
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.ECONNABORTED):
	default:
		w.config.Log.Warn("cannot accept a connection", "error", err)
		w.quota.shortage(w.loop.Now())
		w.pauseAccepting()
	}
	return false
}

func (w *worker) pauseAccepting() {
	for _, listener := range w.listeners {
		w.loop.Unwatch(listener)
	}
	w.loop.After(&w.acceptTimer, acceptPause)
}

func (w *worker) resumeAccepting() {
	for _, listener := range w.listeners {
		if w.watchListener(listener) != nil {
			w.pauseAccepting()
			return
		}
	}
}

func (w *worker) admit(fd sock.FD, client netip.AddrPort, fits bool) {
	flow, err := w.findFlow(fd, client)
	withinShare := w.quota.take(client.Addr())
	owner := w.leastLoaded()
	c := owner.newConn(fd, flow, w.loop.Now())
	var refusal contract.Failure
	switch {
	case err != nil:
		refusal = contract.FailedNoFlow
	case !fits:
		refusal = contract.FailedOverload
	case !withinShare && flow.Frontend.Addr().IsLoopback():
		refusal = contract.FailedClientShare
	}
	if owner == w {
		c.begin(refusal, err)
	} else {
		owner.loop.Post(func() { c.begin(refusal, err) })
	}
}

// findFlow returns as much as is known of the flow even when it fails.
func (w *worker) findFlow(fd sock.FD, client netip.AddrPort) (contract.Flow, error) {
	frontend, err := fd.Local()
	if err != nil {
		return contract.Flow{Client: client}, err
	}
	flow, err := w.config.Kernel.Find(model.TCP, client, frontend)
	flow.Client, flow.Frontend = client, frontend
	return flow, err
}

func (w *worker) leastLoaded() *worker {
	best, least := w, w.load.Load()-imbalance
	for _, other := range w.workers {
		if load := other.load.Load(); load < least {
			best, least = other, load
		}
	}
	return best
}

func (c *conn) begin(refusal contract.Failure, cause error) {
	w := c.worker
	w.add(c)
	w.meter.Flow(c.port.Traffic(), c.flow.Frontend)
	if refusal != "" {
		c.fail(refusal, cause)
		return
	}
	if w.config.DNS.Mode.On() && c.port.Spec().DNS {
		c.becomeDNSStream()
		return
	}
	c.dial(nil)
}
