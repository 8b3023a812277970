package dns

import "time"

// repeat sends an unanswered question again, normally to another endpoint, unless the relay is behind or the client's
// budget is spent. It reports whether it is worth calling again later.
//
// The budget keeps endpoints that are all slow from getting even more queries. A hedge that wins is refunded, and a
// hedge is free if every endpoint tried so far has fallen silent.
func (q *query) repeat(now time.Time) bool {
	s, x := q.session, &q.exchange
	// The answer may be waiting in the relay's own queue, and another query would only lengthen that.
	if q.resolver().behind() {
		return true
	}
	free := q.meetsSilence(now)
	if !free && !s.share.affordsHedge() {
		return true
	}
	hedged := q.hedge()
	if !hedged {
		// No other endpoint is left. A client retransmits its own query, but knows nothing of a walk's probe, so the
		// relay resends a UDP probe once.
		if q.walk == nil || s.stream || x.unheard != 1 {
			return false
		}
		q.resend(now)
	}
	if !free {
		s.share.payForHedge()
		x.paid++
	}
	return hedged
}

// meetsSilence reports whether each endpoint that has the question is silent, and not just slow.
func (q *query) meetsSilence(now time.Time) bool {
	s, x := q.session, &q.exchange
	for leg := range Leg(MaxLegs) {
		if x.tried.has(leg) && !q.resolver().servers.isSilent(s.port, s.link.EndpointOf(leg), x.began, now) {
			return false
		}
	}
	return true
}

// hedge sends the question to one more endpoint, if there is one.
func (q *query) hedge() bool {
	x := &q.exchange
	for leg := range Leg(MaxLegs) {
		if !x.tried.has(leg) && q.session.link.ToEndpoint(leg, x.sent.bytes) {
			x.tried.add(leg)
			x.unheard++
			q.resolver().counts.hedges.Add(1)
			return true
		}
	}
	return false
}
