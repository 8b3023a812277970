package dns

import (
	"crypto/rand"
	"slices"
	"time"

	"github.com/miekg/dns"
)

// walkTimeout is how long a walk may search before the client gets its original NXDOMAIN. It is shorter than the 2.5 s
// after which musl asks again.
const walkTimeout = 2 * time.Second

// stage is what a walk's current question is for.
//
// A and AAAA must settle on one name, also when they come from two sockets and
// when a server treats them differently. So questions of type A decide for both,
// and AAAA has a stage before the search and one after it.
type stage uint8

const (
	// confirming: is the name that the client asked for missing for A as well?
	confirming stage = iota
	// searching: does the candidate exist?
	searching
	// fetching: what AAAA records has the name that exists?
	fetching
)

// walk looks for the first suffix under which a name exists.
type walk struct {
	query    *query
	shortcut bool
	counts   *walkCounts

	base  stem
	ahead []name
	// candidate is the name that the stage asks about, and suffix the one that it was made with.
	candidate, suffix name
	stage             stage
	deadline          time.Time

	// denial is the reply to the client's own question.
	denial      *reply
	denialBytes []byte
	// ttl is the least TTL of the NXDOMAIN replies so far. It caps the CNAME's TTL, since the CNAME is right only while
	// the earlier candidates do not exist.
	ttl   uint32
	probe []byte
}

func (w *walk) start(denial *reply, now time.Time) {
	w.query.walk = w
	w.denial, w.ttl, w.deadline = denial, denial.ttl, now.Add(walkTimeout)
	if w.query.asked.qtype() == dns.TypeAAAA {
		w.stage, w.candidate = confirming, w.query.asked.name()
		w.look(now)
		return
	}
	w.advance(now)
}

func (w *walk) advance(now time.Time) {
	for len(w.ahead) > 0 {
		w.suffix, w.ahead = w.ahead[0], w.ahead[1:]
		candidate, fits := w.base.join(w.suffix)
		// A shortcut stands in for the pod's own walk, which would not leave a suffix out.
		if fits && (w.shortcut || !w.query.resolver().servers.isSilentFor(w.suffix, now)) {
			w.stage, w.candidate = searching, candidate
			w.look(now)
			return
		}
	}
	w.counts.absent.Add(1)
	w.deny(now)
}

func (w *walk) qtype() uint16 {
	if qtype := w.query.asked.qtype(); qtype != dns.TypeAAAA || w.stage == fetching {
		return qtype
	}
	return dns.TypeA
}

// look asks the stage's question.
func (w *walk) look(now time.Time) {
	q := w.query
	probe := q.asked.reask(w.probe, q.session.freshID(), w.candidate, w.qtype())
	w.probe = probe.bytes
	q.ask(probe, w.deadline, now)
}

// timedOut ends a walk whose probe had no reply in time.
func (w *walk) timedOut(now time.Time) {
	r := w.query.resolver()
	// Have retries leave out for a while a suffix whose server stayed silent. That never applies to the cluster's own
	// suffixes, or a Service's short name could resolve under a later suffix.
	if w.stage == searching && now.Sub(w.query.exchange.began) >= walkTimeout/2 && !r.behind() &&
		!w.suffix.endsIn(toName(r.view.Load().domain.Name)) {
		r.servers.noteSilentSuffix(w.suffix, now)
	}
	w.learned(nil, now)
}

// learned takes the reply to a probe, which is nil if none came that can be read.
func (w *walk) learned(got *reply, now time.Time) {
	switch {
	case w.stage == fetching:
		w.deliver(got, now)
	case got != nil && got.msg.Rcode == dns.RcodeNameError:
		w.ttl = min(w.ttl, got.ttl)
		w.advance(now)
	case got == nil || got.msg.Rcode != dns.RcodeSuccess:
		w.fail(now)
	case w.stage == confirming:
		w.counts.absent.Add(1)
		w.deny(now)
	default:
		w.settle(got, now)
	}
}

func (w *walk) settle(found *reply, now time.Time) {
	if w.agreeWithTwin(settled, now) == gaveUp {
		w.counts.failed.Add(1)
		w.deny(now)
		return
	}
	w.counts.found.Add(1)
	if w.query.asked.qtype() != dns.TypeAAAA {
		w.deliver(found, now)
		return
	}
	// The name exists, so fetch its AAAA records with the full timeout of a client's query, and not the walk's.
	w.stage, w.deadline = fetching, now.Add(queryTimeout)
	w.look(now)
}

func (w *walk) fail(now time.Time) {
	w.counts.failed.Add(1)
	if w.agreeWithTwin(gaveUp, now) == settled {
		w.send(w.failureReply(), now)
		return
	}
	w.deny(now)
}

// agreeWithTwin keeps the A and AAAA walks for one name consistent. It returns how the other walk ended, or records and
// returns outcome if this one ends first. A transient fault may hit only one of them, and musl discards the addresses
// of a name for which it also got NXDOMAIN.
func (w *walk) agreeWithTwin(outcome happening, now time.Time) happening {
	q := w.query
	twin := q.event(outcome, q.asked.name())
	switch twin.qtype {
	case dns.TypeA:
		twin.qtype = dns.TypeAAAA
	case dns.TypeAAAA:
		twin.qtype = dns.TypeA
	default:
		return outcome
	}
	history := q.resolver().history
	for _, twin.what = range [...]happening{settled, gaveUp} {
		if history.take(twin, now) {
			return twin.what
		}
	}
	history.note(q.event(outcome, q.asked.name()), now)
	return outcome
}

// deliver answers from the reply about the name that exists.
func (w *walk) deliver(found *reply, now time.Time) {
	switch {
	case found == nil:
		w.send(w.failureReply(), now)
	case w.shortcut && found.isEmpty() && w.query.asked.qtype() == dns.TypeSRV:
		w.deny(now)
	default:
		w.send(w.foundReply(found), now)
	}
}

// deny gives the client the reply that it would have had without the walk.
func (w *walk) deny(now time.Time) { w.query.answer(w.denialBytes, now) }

func (w *walk) send(msg *dns.Msg, now time.Time) {
	w.query.answer(w.query.encode(msg), now)
}

// freshID returns an unpredictable query ID that no pending query of the session uses.
func (s *Session) freshID() uint16 {
	for {
		var random [2]byte
		_, _ = rand.Read(random[:]) // It never fails.
		id := uint16At(random[:], 0)
		inUse := func(q *query) bool {
			return q.asked.id() == id || q.exchange.sent.bytes != nil && q.exchange.sent.id() == id
		}
		if !slices.ContainsFunc(s.pending, inUse) {
			return id
		}
	}
}
