package tcp

import (
	"slices"
	"sync/atomic"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/meter"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
)

// worker is what the connections of one event loop share.
type worker struct {
	*Server
	loop   *poll.Loop
	meter  *meter.Meter
	buffer []byte
	pipes  pipePool
	conns  []*conn
	// load is the number of connections, counting those on their way here.
	load atomic.Int32
	// acceptTimer is set while the worker leaves connections in the backlog.
	acceptTimer poll.Timer
	// departures is the registry's count when the worker last looked.
	departures uint64
}

func newWorker(s *Server, pipes int) *worker {
	w := &worker{Server: s, meter: meter.New(model.TCP), buffer: make([]byte, bufferSize), pipes: pipePool{limit: pipes}}
	w.acceptTimer.Alarm = poll.AlarmFunc(w.resumeAccepting)
	return w
}

func (w *worker) add(c *conn) {
	c.index = len(w.conns)
	w.conns = append(w.conns, c)
}

func (w *worker) remove(c *conn) {
	last := len(w.conns) - 1
	w.conns[c.index] = w.conns[last]
	w.conns[c.index].index = c.index
	w.conns[last] = nil
	w.conns = w.conns[:last]
	w.load.Add(-1)
}

// each visits every connection. The visit may end the one it is given.
func (w *worker) each(visit func(*conn)) {
	for _, c := range slices.Backward(w.conns) {
		visit(c)
	}
}

func (w *worker) chores() {
	w.pipes.trim()
	w.quota.review(w.loop.Now())
	if departures := w.registry.Departures(); departures != w.departures {
		w.departures = departures
		w.each((*conn).suspectIfDeparted)
	}
}
