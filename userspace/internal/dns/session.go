package dns

import (
	"bytes"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
)

// Leg names one of the endpoints that a flow talks to. Leg 0 is the flow's own,
// and each further leg is a different endpoint, opened on first use.
type Leg uint8

// MaxLegs is the most endpoints that one flow talks to.
const MaxLegs = 3

// Link is how a session sends messages. A message is valid only during the call, and the methods must not call back
// into the session.
type Link interface {
	// ToEndpoint reports false when there is no endpoint for the leg.
	ToEndpoint(leg Leg, msg []byte) bool
	ToClient(msg []byte)
	// EndpointOf returns the address of a leg that has been sent to.
	EndpointOf(leg Leg) netip.AddrPort
	// Outrun says that the leg kept silent while another one answered.
	Outrun(leg Leg)
}

// maxStaleIDs bounds Session.stale. A late reply whose ID has been pushed out is passed to the client, which is
// harmless because the client no longer waits for it.
const maxStaleIDs = 64

// Session is the DNS state of one flow.
type Session struct {
	loop   *Loop
	link   Link
	client netip.Addr
	port   model.PortID
	share  *share

	pending []*query
	// stale holds the IDs of finished exchanges that an endpoint may still answer. Such late replies are dropped.
	stale []uint16
	// favourite is the leg that questions go to first: the last one to win a hedge, or else leg 0.
	favourite Leg
	// stream is true over TCP.
	stream bool
	// unfollowed is true once a message was forwarded without a pending query to track it.
	unfollowed bool
	// access decides whether the session may be answered from the cache.
	access access
	// pair is the initial storage of pending, so that the usual A and AAAA queries need no allocation.
	pair [2]*query
}

// query is a client's question that has no answer yet.
type query struct {
	session *Session
	asked   message
	// exchange is the question now in flight: asked itself at first, and then each probe of the walk.
	exchange exchange
	walk     *walk

	timer poll.Timer
}

// NewSession starts the session of a UDP flow.
func (l *Loop) NewSession(client netip.Addr, port model.PortID, link Link) *Session {
	client = client.Unmap()
	s := &Session{loop: l, link: link, client: client, port: port, share: l.resolver.budget.shareOf(client)}
	s.pending = s.pair[:0]
	return s
}

// Query takes a message from the client. It does not keep msg.
func (s *Session) Query(msg []byte, now time.Time) {
	r := s.loop.resolver
	asked, ok := parseQuery(msg)
	if !ok {
		r.counts.opaque.Add(1)
		s.forward(msg, now)
		return
	}
	if q := s.repeated(asked); q != nil {
		r.counts.queries.Add(1)
		q.resend(now)
		return
	}
	if len(s.pending) >= maxPendingOfSession || !r.budget.take(s.share) {
		r.counts.overflow.Add(1)
		s.forward(msg, now)
		return
	}
	r.counts.queries.Add(1)
	q := s.loop.newQuery()
	q.session = s
	q.asked = message{append(q.asked.bytes, msg...), asked.nameEnd}
	s.pending = append(s.pending, q)
	q.ask(q.asked, now.Add(queryTimeout), now)
}

// Reply takes a message from a leg's endpoint. It does not keep msg.
func (s *Session) Reply(leg Leg, msg []byte, now time.Time) {
	if len(msg) < 2 {
		s.link.ToClient(msg)
		return
	}
	id := uint16At(msg, 0)
	// Servers leave the question out of some errors, so the ID has to do for those.
	reply, hasQuestion := parseMessage(msg)
	impostor := false
	for _, q := range s.pending {
		if q.exchange.sent.id() != id {
			continue
		}
		if q.exchange.tried.has(leg) && (!hasQuestion || reply.sameQuestion(q.exchange.sent)) {
			q.heard(leg, msg, now)
			return
		}
		impostor = true
	}
	// The reply matches no pending query. It may answer one that was forwarded untracked or by an earlier daemon, so
	// pass it on. But drop a late duplicate, and a reply that has only the ID of a pending query, unless an untracked
	// query could share that ID.
	if (!impostor || s.unfollowed) && !slices.Contains(s.stale, id) {
		s.link.ToClient(msg)
	}
}

// Idle reports whether no query waits for an answer.
func (s *Session) Idle() bool { return len(s.pending) == 0 }

// Close forgets the pending queries.
func (s *Session) Close() {
	for len(s.pending) > 0 {
		s.finish(s.pending[len(s.pending)-1])
	}
}

func (s *Session) forward(msg []byte, now time.Time) {
	s.unfollowed = true
	if len(msg) >= 2 {
		s.stale = slices.DeleteFunc(s.stale, func(id uint16) bool { return id == uint16At(msg, 0) })
	}
	s.sendFirst(msg, now)
}

// sendFirst sends msg on the favourite leg, or on the flow's own if that one is gone.
func (s *Session) sendFirst(msg []byte, now time.Time) {
	if s.access.firstSent.IsZero() {
		s.access.firstSent = now
	}
	if !s.link.ToEndpoint(s.favourite, msg) && s.favourite != 0 {
		s.favourite = 0
		s.link.ToEndpoint(0, msg)
	}
}

// repeated returns the pending query that asked is a retransmission of.
func (s *Session) repeated(asked message) *query {
	if s.stream {
		return nil
	}
	for _, q := range s.pending {
		if q.asked.id() == asked.id() && bytes.Equal(q.asked.bytes, asked.bytes) {
			return q
		}
	}
	return nil
}

func (s *Session) noteStale(id uint16) {
	if len(s.stale) == maxStaleIDs {
		s.stale = slices.Delete(s.stale, 0, 1)
	}
	s.stale = append(s.stale, id)
}

func (s *Session) finish(q *query) {
	i := slices.Index(s.pending, q)
	s.pending = slices.Delete(s.pending, i, i+1)
	s.loop.resolver.budget.release(s.share)
	s.loop.recycle(q)
}

// answer gives the client its reply, which ends the query.
func (q *query) answer(reply []byte, now time.Time) {
	if isEmpty(reply) {
		q.resolver().history.note(q.event(missed, q.asked.name()), now)
	}
	q.session.link.ToClient(reply)
	q.session.finish(q)
}

func (q *query) resolver() *Resolver { return q.session.loop.resolver }

func (q *query) event(what happening, about name) event {
	return event{what, q.session.client, about, q.asked.qtype()}
}
