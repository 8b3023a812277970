package tcp

import (
	"errors"
	"log/slog"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

const (
	// These bound the dials in progress, in all and for one client. Each costs a few hundred bytes and no socket. Past
	// either bound, a new flow goes direct.
	mostHeld         = 16384
	mostHeldOfClient = 1024
	// eventsPerTurn keeps a flood of SYNs from starving the loop's connections.
	eventsPerTurn = 64
	// pinnedTimeout is the shortest timeout for an endpoint that the client is pinned to. It is generous because trying
	// another endpoint moves the client's affinity.
	pinnedTimeout = time.Second
	// rescueInterval is how often eBPF is asked for direct flows whose SYN has had no answer for 100 ms. Such a flow is
	// thus found within 200 ms, before the default dial timeout of 250 ms is up.
	rescueInterval = 100 * time.Millisecond
)

// dialer conducts every handshake, on the first worker's loop. It gives the client's SYN to
// one endpoint after another, and the client hears nothing until one of them has accepted.
type dialer struct {
	*worker
	dials    map[contract.FlowID]*dial
	ofClient map[netip.Addr]int
	event    contract.Handshake
	// acceptTimer is set while the dialer leaves localhost connections in the backlog.
	acceptTimer poll.Timer
	rescueTimer poll.Timer
	holds       holds
}

// dial is a connection that no endpoint has accepted yet.
type dial struct {
	dialer *dialer
	flow   contract.Flow
	port   *balance.Port
	syn    contract.Header
	// tried holds the endpoints that have failed, and last says that the present one is the last.
	tried []netip.AddrPort
	last  bool
	// opened is when the client's first SYN came, and dialed when the present attempt began.
	opened, dialed time.Time
	timer          poll.Timer
	// room is nil unless the port holds connections until it has an endpoint (see hold.go). parked is true while this
	// dial waits in the room's queue, and waited stays true afterwards, until an endpoint accepts.
	room           *waitingRoom
	parked, waited bool
	// socket and admitted are for a localhost NodePort.
	socket   sock.FD
	admitted bool
}

func newDialer(w *worker) *dialer {
	r := &dialer{worker: w, dials: map[contract.FlowID]*dial{}, ofClient: map[netip.Addr]int{}}
	r.acceptTimer.Alarm = poll.AlarmFunc(r.resumeAccepting)
	r.rescueTimer.Alarm = poll.AlarmFunc(r.rescueOverdue)
	r.initHolds()
	return r
}

func (r *dialer) rescueOverdue() {
	r.config.Kernel.RescueOverdue()
	now := r.loop.Now()
	// Align the timer to a multiple of the interval, so that it coincides with the gate's pulses and saves wake-ups.
	r.loop.After(&r.rescueTimer, rescueInterval-now.Sub(now.Truncate(rescueInterval)))
}

func (r *dialer) watchHandshakes() error {
	r.loop.After(&r.rescueTimer, rescueInterval)
	return r.loop.Watch(sock.FD(r.config.Kernel.HandshakeEvents()), unix.EPOLLIN, poll.HandlerFunc(func(uint32) {
		for range eventsPerTurn {
			if !r.config.Kernel.NextHandshake(&r.event) {
				return
			}
			r.handle(&r.event)
		}
	}))
}

func (r *dialer) handle(event *contract.Handshake) {
	d := r.dials[event.Flow.ID]
	switch event.Kind {
	case contract.Opened, contract.Rescued:
		if event.Kind == contract.Opened {
			r.loop.NoteDelay(event.Waited)
		}
		if d == nil {
			r.open(event)
		}
	case contract.Refused:
		if d != nil && !d.parked && d.flow.Attempt == event.Flow.Attempt {
			d.refused(unix.ECONNREFUSED)
		}
	case contract.Accepted:
		// d is nil if an earlier daemon did the dialling. The event alone has all that is needed to make the sockets.
		d.accepted()
		r.splice(event)
	case contract.AcceptedInKernel:
		d.accepted()
		if !event.Flow.Rescued {
			r.meter.Handoffs.Add(1)
		}
	}
}

// open begins to dial for a client's SYN.
func (r *dialer) open(event *contract.Handshake) {
	flow := &event.Flow
	client := flow.Client.Addr()
	crowded := len(r.dials) >= mostHeld || r.ofClient[client]-r.holds.parkedOf[client] >= mostHeldOfClient
	if flow.IsLocalhost() {
		// A localhost flow cannot go direct. With too many dials in progress its SYN is ignored, and the client
		// retransmits.
		if !crowded {
			r.add(flow, &event.Header, event.Age).beginOnNode()
		}
		return
	}
	// The SYN of a node's client or of a rescued flow is already on its way, to an endpoint that netfilter or eBPF
	// chose.
	sent := (flow.FromNode || flow.Rescued) && !flow.Held
	if crowded && !sent && r.awaitsEndpoint(flow) {
		_ = r.config.Kernel.GiveUp(flow.ID, &event.Header) // or the flow has gone
		return
	}
	if crowded {
		held := &event.Header
		if sent {
			held = nil
		}
		_ = r.config.Kernel.SendDirect(flow.ID, held, contract.TooManyHeld) // or the flow has gone
		return
	}
	d := r.add(flow, &event.Header, event.Age)
	if !flow.Rescued {
		r.meter.Flow(flow.Frontend)
	}
	if sent {
		d.follow(event.Waited)
	} else {
		d.next(nil)
	}
}

// follow takes charge of a first attempt that netfilter or eBPF made. waited is how long ago its SYN was sent.
func (d *dial) follow(waited time.Duration) {
	r := d.dialer
	d.last, d.dialed = d.flow.LastAttempt, r.loop.Now().Add(-waited)
	// netfilter may have drawn an endpoint that this client skips, so move on at once. A rescued flow needs no such
	// check: eBPF knows which endpoints are failing, and picks one only to test whether it has recovered.
	if d.flow.FromNode && d.port.IsSkipped(d.flow.Endpoint, d.flow.Client.Addr(), r.loop.Now()) {
		d.tried = append(d.tried, d.flow.Endpoint)
		if choice, found := d.choose(); found {
			d.send(choice)
			return
		}
		d.tried = nil
	}
	r.loop.At(&d.timer, d.dialed.Add(d.timeout(balance.Choice{Last: d.last, Pinned: d.port.Spec().Affinity > 0})))
}

func (r *dialer) add(flow *contract.Flow, syn *contract.Header, age time.Duration) *dial {
	d := &dial{
		dialer: r, flow: *flow, port: r.registry.Port(flow.Port), syn: *syn,
		opened: r.loop.Now().Add(-age), dialed: r.loop.Now(), socket: sock.None,
	}
	d.timer.Alarm = d
	r.dials[flow.ID] = d
	r.ofClient[flow.Client.Addr()]++
	d.enterRoom()
	return d
}

// end forgets the dial.
func (d *dial) end() {
	r, client := d.dialer, d.flow.Client.Addr()
	d.closeSocket()
	d.leaveRoom()
	if d.flow.IsLocalhost() {
		r.quota.give(client)
	}
	r.loop.Cancel(&d.timer)
	delete(r.dials, d.flow.ID)
	r.ofClient[client]--
	if r.ofClient[client] == 0 {
		delete(r.ofClient, client)
	}
}

// choose returns the endpoint for the next attempt, if one is left.
func (d *dial) choose() (balance.Choice, bool) {
	r := d.dialer
	attempts := len(r.config.DialTimeouts)
	if len(d.tried) >= attempts {
		return balance.Choice{}, false
	}
	pick := d.port.Pick
	if len(d.tried) == attempts-1 {
		pick = d.port.PickLast
	}
	choice, found := pick(d.flow.Set, d.flow.Client.Addr(), d.tried, r.loop.Now())
	// eBPF counts the retries of a direct flow.
	if found && len(d.tried) > 0 && !d.flow.Rescued {
		r.meter.DialRetry()
	}
	return choice, found
}

func (d *dial) timeout(choice balance.Choice) time.Duration {
	r := d.dialer
	timeout := max(r.dialTimeout(len(d.tried), choice.Last), 2*d.port.SlowHandshake())
	if choice.Pinned {
		timeout = max(timeout, pinnedTimeout)
	}
	return min(timeout, r.longestTimeout)
}

func (s *Server) dialTimeout(attempt int, last bool) time.Duration {
	if last || attempt >= len(s.config.DialTimeouts)-1 {
		return s.longestTimeout
	}
	return s.config.DialTimeouts[attempt]
}

// next starts the next attempt. The cause is what ended the one before.
func (d *dial) next(cause error) {
	if d.flow.IsLocalhost() {
		d.nextOnNode(cause)
		return
	}
	choice, found := d.choose()
	refused := errors.Is(cause, unix.ECONNREFUSED)
	if !found && !refused && len(d.tried) > 0 && d.mayHold() {
		// The last attempt timed out, so start another round and do not park. Parking takes the flow's endpoint away,
		// so one that is merely slow could never answer.
		d.tried = nil
		choice, found = d.choose()
	}
	switch {
	case found:
		d.send(choice)
	case d.park():
	case refused:
		// Nothing is left to try, but eBPF hid the last refusal from the client. Dial the same endpoint as the last
		// attempt, so that its next refusal reaches the client.
		d.sendAttempt(balance.Choice{Endpoint: d.flow.Endpoint, Last: true}, true)
	case len(d.tried) == 0 && d.room != nil:
		_ = d.dialer.config.Kernel.GiveUp(d.flow.ID, &d.syn) // or the flow has gone
		d.giveUp(contract.FailedNoEndpoint)
	default:
		d.leaveToKernel(cause)
	}
}

// send dials the chosen endpoint. While the connection may still be held, no attempt is marked as the last, so that a
// refusal does not reach the client.
func (d *dial) send(choice balance.Choice) { d.sendAttempt(choice, choice.Last && !d.mayHold()) }

func (d *dial) sendAttempt(choice balance.Choice, last bool) {
	r := d.dialer
	attempt := contract.Attempt{
		Endpoint: choice.Endpoint, Timeout: d.timeout(choice), Last: last, ProxySize: uint8(len(proxyHeader(&d.flow))),
	}
	flow, err := r.config.Kernel.Dial(d.flow.ID, &d.syn, attempt)
	if err != nil {
		d.meet(err)
		return
	}
	// Use the real time: loop.Now is from the start of the loop's turn, and under load that would shorten the timeout.
	d.flow, d.last, d.dialed = flow, last, time.Now()
	r.loop.At(&d.timer, d.dialed.Add(attempt.Timeout))
}

// meet handles an error from Kernel.Dial or Kernel.Hold.
func (d *dial) meet(err error) {
	switch {
	case errors.Is(err, contract.ErrAnswered):
		// An endpoint has just accepted, and the event that says so is on its way. The timer ends the dial if that is
		// lost.
		d.last = true
		d.dialer.loop.After(&d.timer, d.dialer.longestTimeout)
	case !errors.Is(err, contract.ErrNoEndpoint):
		d.end()
	case !d.park():
		// The kernel's maps do not have this endpoint, because a Service's change reaches them just after the relay.
		d.leaveToKernel(err)
	}
}

// leaveToKernel ends the relay's part. The client goes on waiting for as long as it likes,
// and eBPF finds an endpoint for each SYN that it sends again.
func (d *dial) leaveToKernel(cause error) {
	held := &d.syn
	if d.flow.Endpoint.IsValid() && !d.flow.Held {
		held = nil
	}
	_ = d.dialer.config.Kernel.SendDirect(d.flow.ID, held, contract.Undiverted) // or the flow has gone
	d.log("the kernel goes on dialling", cause)
	d.end()
}

// Due handles the end of an attempt's time.
func (d *dial) Due() {
	switch {
	case d.parked:
		d.resume()
	case d.admitted:
		d.end()
	case !d.flow.IsLocalhost():
		d.timeOut()
	case d.socket.WasConnected():
		d.Ready(0)
	default:
		d.fail(unix.ETIMEDOUT)
	}
}

// timeOut handles an attempt whose time is up. It asks eBPF what became of the SYN before it blames the endpoint, since
// the event for an answer may still be waiting in the relay's queue.
func (d *dial) timeOut() {
	switch d.dialer.config.Kernel.Progress(d.flow.ID) {
	case contract.Settled:
		d.end()
	case contract.Blocked:
		// The firewall may let the SYN reach another endpoint.
		d.moveOn(unix.EPERM)
	case contract.Lost:
		d.moveOn(unix.ETIMEDOUT)
	case contract.Unanswered:
		d.fail(unix.ETIMEDOUT)
	}
}

func (d *dial) refused(cause error) {
	if d.last {
		// eBPF passes the refusal of the last attempt on to the client, so the connection has failed.
		d.blame(cause)
		d.log("dial failed", cause)
		d.giveUp(contract.FailedDial)
		return
	}
	d.fail(cause)
}

func (d *dial) blame(cause error) {
	d.port.Failed(d.flow.Endpoint, d.flow.Client.Addr(), faultOf(cause), d.dialer.loop.Now())
}

func faultOf(cause error) balance.Fault {
	if errors.Is(cause, unix.ECONNREFUSED) {
		return balance.Refusal
	}
	return balance.Silence
}

// fail blames the endpoint, and moves on.
func (d *dial) fail(cause error) {
	d.blame(cause)
	d.moveOn(cause)
}

func (d *dial) moveOn(cause error) {
	d.log("dial failed", cause)
	d.report(cause)
	d.tried = append(d.tried, d.flow.Endpoint)
	if d.last && !d.flow.IsLocalhost() {
		d.leaveToKernel(cause)
		return
	}
	d.next(cause)
}

// report tells operators of a failed attempt, unless eBPF has seen the endpoint's refusal for itself.
func (d *dial) report(err error) {
	cause := contract.CauseUnreachable
	switch {
	case errors.Is(err, unix.ETIMEDOUT):
		cause = contract.CauseTimedOut
	case errors.Is(err, unix.EPERM):
		cause = contract.CauseBlocked
	case !d.flow.IsLocalhost():
		return
	case errors.Is(err, unix.ECONNREFUSED):
		cause = contract.CauseRefused
	}
	d.dialer.config.Kernel.ReportDial(d.flow.ID, d.flow.Endpoint, cause)
}

func (d *dial) giveUp(why contract.Failure) {
	d.dialer.meter.Failure(d.flow.Frontend, why)
	d.end()
}

// accepted records that the endpoint has accepted the connection, and ends the dial. It does nothing if d is nil.
func (d *dial) accepted() {
	if d == nil {
		return
	}
	d.port.Answered(d.flow.Endpoint, d.flow.Client.Addr(), d.dialer.loop.Now())
	d.noteAnswer()
	// After a second the client retransmits its SYN, so a longer time may reflect packet loss and not a slow endpoint.
	if took := d.dialer.loop.Now().Sub(d.dialed); took < time.Second {
		d.port.NoteHandshake(took)
	}
	d.end()
}

func (d *dial) log(message string, cause error) {
	if w := d.dialer.worker; w.logs() && cause != nil {
		w.logFlow(message, &d.flow, d.port, slog.String("error", cause.Error()))
	}
}
