package dns

import (
	"bytes"
	"time"

	"github.com/miekg/dns"
)

// search starts a walk for a name that got NXDOMAIN, if a shortcut or a retry applies, and reports whether it did.
func (q *query) search(denial []byte, now time.Time) bool {
	w := q.planShortcut(now)
	if w == nil {
		w = q.planRetry(now)
	}
	if w == nil || len(denial) > maxHeldSize {
		return false
	}
	decoded := decode(denial)
	if decoded == nil || decoded.msg.Rcode != dns.RcodeNameError {
		return false
	}
	w.denialBytes = bytes.Clone(denial)
	w.start(decoded, now)
	return true
}

func (q *query) planShortcut(now time.Time) *walk {
	r := q.resolver()
	list := r.searchListOf(q.session.client)
	base := list.shortcutBase(q.asked)
	if len(base) == 0 || q.isLaterStep(list, now) {
		return nil
	}
	return &walk{query: q, shortcut: true, base: base, ahead: list.shortcut, counts: &r.counts.shortcuts}
}

// isLaterStep reports whether a name that looks like the start of a walk is in
// the middle of another. A pod in prod that looks for db.prod asks second for
// db.prod.svc.cluster.local, and must not be given whatever db resolves to.
func (q *query) isLaterStep(list *searchList, now time.Time) bool {
	for _, suffix := range list.shortcut {
		if base, found := q.asked.name().cut(suffix); found {
			first, fits := base.join(list.suffixes[0])
			if fits && q.resolver().history.has(q.event(missed, first), now) {
				return true
			}
		}
	}
	return false
}

func (q *query) planRetry(now time.Time) *walk {
	r := q.resolver()
	v := r.view.Load()
	suffixes := v.searchListOf(q.session.client).retrySuffixes(q.asked)
	base, _ := q.asked.name().cut(root)
	// A client that has just tried the shared suffixes has made its own walk, and needs no retry. The namespace's
	// suffix is not required as evidence: just after an address is reused, sluice may take the pod for the previous
	// one. It would then miss the pod's walk, and retry the name in the previous pod's namespace.
	if len(suffixes) == 0 || q.hasWalked(base, v.shared, now) {
		return nil
	}
	return &walk{query: q, base: base, ahead: suffixes, counts: &r.counts.retries}
}

// hasWalked reports whether the client has just tried base with each suffix.
func (q *query) hasWalked(base stem, suffixes []name, now time.Time) bool {
	for _, suffix := range suffixes {
		step, fits := base.join(suffix)
		if fits && !q.resolver().history.take(q.event(missed, step), now) && !q.mayHaveMissedUnseen(step, now) {
			return false
		}
	}
	return len(suffixes) > 0
}

// mayHaveMissedUnseen reports whether eBPF holds a denial of the step, which the client would get without the relay's
// knowledge. With --dns-all-suffixes, a name of several labels gets no such benefit of the doubt: another program's walk
// may have left those denials on its way to a name that exists.
func (q *query) mayHaveMissedUnseen(step name, now time.Time) bool {
	s := q.session
	if s.access.witness == nil || q.resolver().config.AllSuffixes && !q.asked.name().isSingleLabel() {
		return false
	}
	var buffer [maxQuerySize]byte
	return q.resolver().cache.kernelDenies(s.access.origin.Asker, q.asked.reask(buffer[:], 0, step, q.asked.qtype()), now)
}
