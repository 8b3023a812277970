package dns

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/sluice-proxy/sluice/internal/dnscache"
)

// An answer from the cache passes no firewall, so a client gets one only with recent proof that the firewall lets its
// queries through. A server's reply is that proof for its own flow. If the flow was new to conntrack, the reply also
// earns a lease, which covers the client's other flows. A reply on an old flow earns none, since a firewall lets
// established flows go on after it has begun to deny new ones.

// leaseStep is the least by which a lease is extended, which spares most replies a system call.
const leaseStep = time.Second

// Origin is where the queries of a UDP flow come from.
type Origin struct {
	dnscache.Asker
	// IsNew is true if conntrack has no entry for the flow yet.
	IsNew bool
}

// Witness can tell where a flow's replies go.
type Witness interface {
	// AnsweredPod reports whether a reply has left by the link that the queries came in on, and that link is a pod's.
	AnsweredPod() bool
}

// access is what decides whether a session may be answered from the cache.
type access struct {
	origin Origin
	// witness is nil if the session does not use the cache.
	witness Witness
	// firstSent is when the flow's first query left, and answered when its own endpoint last replied.
	firstSent, answered time.Time
}

// UseCache lets the session's answers be cached, if they turn out to be a pod's.
func (s *Session) UseCache(origin Origin, witness Witness) {
	if s.loop.resolver.config.Cache {
		s.access = access{origin: origin, witness: witness}
	}
}

// recall returns a reply from the cache, which is valid until the next call in this Loop, or nil.
func (s *Session) recall(question message, now time.Time) []byte {
	if s.access.witness == nil {
		return nil
	}
	r, onOwnFlow := s.loop.resolver, now.Sub(s.access.answered) < dnscache.LeaseTime
	answer := r.cache.find(s.access.origin.Asker, question, onOwnFlow, now)
	if answer == nil {
		r.counts.cacheMisses.Add(1)
		return nil
	}
	r.counts.cacheHits.Add(1)
	s.loop.recalled = answer.AppendReply(s.loop.recalled[:0], question.bytes, now)
	return s.loop.recalled
}

// remember offers an endpoint's reply to the cache. A reply on the flow's own leg also proves that the firewall lets
// the client through, and may extend its lease.
func (s *Session) remember(leg Leg, question message, reply []byte, isProbe bool, now time.Time) {
	a, c := &s.access, s.loop.resolver.cache
	if a.witness == nil {
		return
	}
	if leg == 0 {
		if !c.knows(a.origin.Asker) && !a.witness.AnsweredPod() {
			a.witness = nil
			return
		}
		a.answered = now
		var until time.Time
		if a.origin.IsNew {
			until = a.firstSent.Add(dnscache.LeaseTime)
		}
		c.lease(a.origin.Asker, until, now)
	}
	c.offer(a.origin.Asker, question, reply, isProbe, now)
}

// tokenOf hashes the asker together with its pod's identity, so that a new pod on a reused address gets a new token.
// The hash has no seed, so the next daemon derives the same token and can adopt the kernel's entries.
func (v *view) tokenOf(id dnscache.Asker) dnscache.Token {
	pod := v.clients[id.Client]
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %s %s %q %q %q", id.Link, id.Client, id.Frontend, pod.Namespace, pod.Name,
		pod.UID))
	return dnscache.Token(binary.BigEndian.Uint64(sum[:]) | 1)
}

func (c *cache) knows(id dnscache.Asker) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.askers[id] != nil
}

// lease makes the asker known, if there is room, and extends its lease.
func (c *cache) lease(id dnscache.Asker, until, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	a := c.askers[id]
	isNew := a == nil
	if isNew {
		a = c.addAsker(id)
		if a == nil {
			return
		}
	}
	a.active = now
	if isNew || until.Sub(a.until) >= leaseStep {
		a.until = until
		c.report(c.kernel.PutLease(id, dnscache.Lease{Token: a.token, Until: until}))
	}
}

// forgetFormerPods empties the cache for each address that has passed to another pod.
func (c *cache) forgetFormerPods() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, a := range c.askers {
		if c.view.Load().tokenOf(id) != a.token {
			c.removeAsker(a)
		}
	}
}
