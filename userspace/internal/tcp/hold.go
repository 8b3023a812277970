package tcp

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
)

// A Service may ask that a connection wait while it has no endpoint, or while all of them refuse. The client's SYN is
// then parked. At each interval one parked SYN of the port tries the endpoints again. All of them try once an endpoint
// has accepted a connection, or the Service has changed.

const (
	// holdInterval paces those tries. It is well below the 100 ms within which a new endpoint must get its connections.
	holdInterval = 25 * time.Millisecond
	// mostParked lets parked SYNs use only half of mostHeld, so that Services which do answer can still be dialled.
	mostParked = mostHeld / 2
	// mostParkedOfClient is in addition to mostHeldOfClient, for the same reason.
	mostParkedOfClient = 1024
	// needPodsInterval is the least time between two calls of Config.NeedPods for one Service.
	needPodsInterval = 10 * time.Second
	// needPodsRate and needPodsBurst limit those calls for all Services together.
	needPodsRate, needPodsBurst = 2, 20
)

// holds is the dialer's record of the ports that hold connections.
type holds struct {
	rooms map[model.PortID]*waitingRoom
	timer poll.Timer
	// parked counts the parked dials, and parkedOf those of each client.
	parked   int
	parkedOf map[netip.Addr]int
	// calledFor holds the time of each Service's latest call of Config.NeedPods.
	calledFor map[model.ServiceName]time.Time
	calls     *rate.Limiter

	// These are for the statistics, which are read from another goroutine.
	waiting        atomic.Pointer[map[model.ServiceName]int]
	served, failed atomic.Uint64
}

// waitingRoom holds the handshakes of one port.
type waitingRoom struct {
	// spec is the port's state when the room was last looked at.
	spec  *model.Port
	dials map[*dial]struct{}
	// queue holds those that are parked, in the order of their next try.
	queue []*dial
	// answered is true if an endpoint has accepted a connection since that look.
	answered bool
}

func (r *dialer) initHolds() {
	r.holds.rooms, r.holds.calledFor = map[model.PortID]*waitingRoom{}, map[model.ServiceName]time.Time{}
	r.holds.parkedOf = map[netip.Addr]int{}
	r.holds.calls = rate.NewLimiter(needPodsRate, needPodsBurst)
	r.holds.timer.Alarm = poll.AlarmFunc(r.tendRooms)
}

// holdEnds is in the past for a port that holds no connections.
func (d *dial) holdEnds() time.Time { return d.opened.Add(d.port.Spec().Balancing.Hold) }

func (d *dial) mayHold() bool {
	return d.port.Spec().Balancing.Hold > 0 && d.dialer.loop.Now().Before(d.holdEnds())
}

// awaitsEndpoint reports whether the flow came to the relay only to be held. The direct lane has nowhere to send it.
func (r *dialer) awaitsEndpoint(flow *contract.Flow) bool {
	spec := r.registry.Port(flow.Port).Spec()
	return spec.Balancing.Hold > 0 && len(spec.Members(flow.Set)) == 0
}

// enterRoom adds the dial to its port's waiting room, if the port holds connections. tendRooms then tells the dial of
// changes to the port.
func (d *dial) enterRoom() {
	h := &d.dialer.holds
	if d.room != nil || d.port.Spec().Balancing.Hold == 0 {
		return
	}
	d.room = h.rooms[d.flow.Port]
	if d.room == nil {
		d.room = &waitingRoom{spec: d.port.Spec(), dials: map[*dial]struct{}{}}
		h.rooms[d.flow.Port] = d.room
	}
	d.room.dials[d] = struct{}{}
	if !h.timer.IsSet() {
		d.dialer.loop.After(&h.timer, holdInterval)
	}
}

func (d *dial) leaveRoom() {
	if d.room == nil {
		return
	}
	d.unpark()
	delete(d.room.dials, d)
	if d.waited {
		d.dialer.holds.failed.Add(1)
	}
}

// noteAnswer records that an endpoint has accepted this connection, and has the port's parked dials try again at once.
func (d *dial) noteAnswer() {
	h := &d.dialer.holds
	if d.waited {
		d.waited = false
		h.served.Add(1)
	}
	if d.room != nil && len(d.room.queue) > 0 {
		d.room.answered = true
		d.dialer.loop.After(&h.timer, 0)
	}
}

// park keeps the client's SYN back, and reports whether the port and the relay allow that.
func (d *dial) park() bool {
	r, client := d.dialer, d.flow.Client.Addr()
	if !d.mayHold() || r.holds.parked >= mostParked || r.holds.parkedOf[client] >= mostParkedOfClient {
		return false
	}
	if !d.flow.IsLocalhost() {
		flow, err := r.config.Kernel.Hold(d.flow.ID, d.holdEnds().Sub(r.loop.Now()))
		if err != nil {
			d.meet(err)
			return true
		}
		d.flow = flow
	}
	d.enterRoom()
	d.parked, d.waited, d.tried, d.last = true, true, nil, false
	d.room.queue = append(d.room.queue, d)
	r.holds.parked++
	r.holds.parkedOf[client]++
	r.loop.At(&d.timer, d.holdEnds())
	return true
}

func (d *dial) unpark() {
	if !d.parked {
		return
	}
	d.parked = false
	h, client := &d.dialer.holds, d.flow.Client.Addr()
	h.parked--
	h.parkedOf[client]--
	if h.parkedOf[client] == 0 {
		delete(h.parkedOf, client)
	}
	// The dial is nearly always at the head of the queue, where removing it needs no search or copy.
	if queue := d.room.queue; len(queue) > 0 && queue[0] == d {
		d.room.queue = queue[1:]
	} else if at := slices.Index(queue, d); at >= 0 {
		d.room.queue = slices.Delete(queue, at, at+1)
	}
}

// resume gives a parked dial another round of the endpoints.
func (d *dial) resume() {
	d.unpark()
	d.port = d.dialer.registry.Port(d.flow.Port)
	d.next(errHeld)
}

// errHeld is the cause of the first attempt after a wait.
var errHeld = errors.New("no endpoint has accepted the connection")

func (r *dialer) tendRooms() {
	h := &r.holds
	waiting := map[model.ServiceName]int{}
	for id, room := range h.rooms {
		service := room.spec.Key.Service
		r.tend(room, r.registry.Port(id).Spec())
		for d := range room.dials {
			if d.waited {
				waiting[service]++
			}
		}
		if len(room.dials) == 0 {
			delete(h.rooms, id)
		}
	}
	h.waiting.Store(&waiting)
	r.callForPods(waiting)
	if len(h.rooms) > 0 {
		r.loop.After(&h.timer, holdInterval)
	}
}

func (r *dialer) tend(room *waitingRoom, spec *model.Port) {
	changed := spec != room.spec
	if changed {
		for d := range room.dials {
			d.hasten(spec)
		}
	}
	var going []*dial
	switch {
	case changed || room.answered:
		going = slices.Clone(room.queue)
	case len(room.queue) > 0 && slices.ContainsFunc(spec.Endpoints, model.Endpoint.TakesFlows):
		going = []*dial{room.queue[0]}
	}
	room.spec, room.answered = spec, false
	for _, d := range going {
		d.resume()
	}
}

// hasten cuts an attempt short when the port has changed. Its endpoint may be a pod that has been replaced.
func (d *dial) hasten(spec *model.Port) {
	if d.parked || d.admitted || d.last {
		return
	}
	r, due := d.dialer, d.dialed.Add(d.dialer.config.DialTimeouts[0])
	if endpoint, _ := spec.Endpoint(d.flow.Endpoint); !endpoint.TakesFlows() {
		due = r.loop.Now()
	}
	r.loop.At(&d.timer, due)
}

func (r *dialer) callForPods(waiting map[model.ServiceName]int) {
	h, now := &r.holds, r.loop.Now()
	maps.DeleteFunc(h.calledFor, func(_ model.ServiceName, at time.Time) bool { return now.Sub(at) >= needPodsInterval })
	for service := range waiting {
		if _, called := h.calledFor[service]; !called && r.config.NeedPods != nil && h.calls.AllowN(now, 1) {
			h.calledFor[service] = now
			r.config.NeedPods(service)
		}
	}
}

func (h *holds) addTo(stats *contract.Stats) {
	stats.HoldsServed, stats.HoldsFailed = h.served.Load(), h.failed.Load()
	if waiting := h.waiting.Load(); waiting != nil {
		stats.Held = *waiting
	}
}
