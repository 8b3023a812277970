package dns

import (
	"time"

	"github.com/sluice-proxy/sluice/internal/dnscache"
)

// Adopt takes over what an earlier daemon left in the kernel's cache. Pods, Services or settings may
// have changed in between, so it removes each answer that this daemon would not have put there.
func (r *Resolver) Adopt(now time.Time) error {
	c := r.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	leases, answers, err := c.kernel.Contents()
	if err != nil {
		return err
	}
	heirs := map[dnscache.Token]*asker{}
	for id, lease := range leases {
		if r.config.Cache && lease.Token == c.view.Load().tokenOf(id) {
			heirs[lease.Token] = c.addAsker(id)
		}
		if a := heirs[lease.Token]; a != nil {
			a.until, a.active = lease.Until, now
		} else {
			c.report(c.kernel.DeleteLease(id))
		}
	}
	for token, ofAsker := range answers {
		for _, answer := range ofAsker {
			if a := heirs[token]; a == nil || !c.adopt(a, answer, now) {
				c.report(c.kernel.DeleteAnswer(token, answer.Key))
			}
		}
	}
	return nil
}

func (c *cache) adopt(a *asker, answer *dnscache.Answer, now time.Time) bool {
	question, ok := parseQuery([]byte(answer.Key))
	if !ok || !now.Before(answer.Expires()) {
		return false
	}
	bytes := answer.AppendReply(nil, question.bytes, answer.Received)
	reply, v := decode(bytes), c.view.Load()
	if reply == nil || v.searchListOf(a.id.Client).mustSee(question, bytes) {
		return false
	}
	services, agrees := c.directory.check(question, reply.msg, v.domain.Name)
	if agrees {
		known := order{evidence: enoughEvidence, varies: answer.Shuffle.Count > 0}
		c.add(a, &entry{Answer: answer, services: services, order: known.after(reply.msg), usable: true, inKernel: true})
	}
	return agrees
}
