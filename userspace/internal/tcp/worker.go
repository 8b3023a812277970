package tcp

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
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
	// departures is the registry's count when the worker last looked.
	departures uint64
}

func newWorker(s *Server, pipes int) *worker {
	return &worker{Server: s, meter: meter.New(model.TCP), buffer: make([]byte, bufferSize), pipes: pipePool{limit: pipes}}
}

// imbalance is how many more connections a worker may have than another before it passes new ones on. Passing one on
// costs a wake-up of the other loop, which is not worthwhile under a light load.
const imbalance = 8

func (w *worker) leastLoaded() *worker {
	best, least := w, w.load.Load()-imbalance
	for _, other := range w.workers {
		if load := other.load.Load(); load < least {
			best, least = other, load
		}
	}
	return best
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

// logs guards each call of logFlow, whose arguments would allocate.
func (s *Server) logs() bool { return s.config.Log.Enabled(context.Background(), contract.LevelFlow) }

func (s *Server) logFlow(message string, flow *contract.Flow, port *balance.Port, attrs ...slog.Attr) {
	s.config.Log.LogAttrs(context.Background(), contract.LevelFlow, message, append([]slog.Attr{
		slog.String("service", port.Spec().Key.String()),
		slog.String("client", flow.Client.String()),
		slog.String("frontend", flow.Frontend.String()),
		slog.String("endpoint", flow.Endpoint.String()),
	}, attrs...)...)
}
