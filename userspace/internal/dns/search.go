package dns

import (
	"bytes"
	"slices"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// maxSuffixes is where the kubelet cuts a search list.
const maxSuffixes = 32

// arpa holds the reverse zones, whose names no resolver searches for.
var arpa = toName("arpa")

// searchList is what is known of one client's resolver.
type searchList struct {
	namespace string
	// suffixes are tried in order by a retry.
	suffixes []name
	// own holds the suffixes of a pod that does not use the cluster's.
	own []name
	// shortcut holds the steps of the pod's own walk after its first: the other
	// suffixes, then the bare name. It is nil unless shortcuts apply to the client.
	shortcut []name
}

func newSearchList(config contract.DNSConfig, client model.DNSClient) *searchList {
	suffixes := toNames(config.Suffixes(client.Namespace, client.Searches...))
	list := &searchList{namespace: client.Namespace, suffixes: suffixes[:min(len(suffixes), maxSuffixes)]}
	switch {
	case !client.ClusterSearch:
		list.own = toNames(contract.CleanSuffixes(client.Searches))
	case config.Mode == contract.DNSShortcut && len(suffixes) > 0:
		list.shortcut = slices.Concat(list.suffixes[1:], []name{root})
	}
	return list
}

func toNames(domains []string) []name {
	names := make([]name, len(domains))
	for i, domain := range domains {
		names[i] = toName(domain)
	}
	return names
}

// search starts a walk for a name that was denied, if one is called for.
func (q *query) search(denial []byte, now time.Time) bool {
	w := q.planShortcut(now)
	if w == nil {
		w = q.planRetry(now)
	}
	if w == nil || len(denial) > maxHeldSize {
		return false
	}
	decoded := decode(denial, now)
	if decoded == nil || decoded.msg.Rcode != dns.RcodeNameError || decoded.isSigned() {
		return false
	}
	w.remember(q.asked.name(), q.asked.qtype(), decoded)
	w.denialBytes = bytes.Clone(denial)
	w.start(decoded, now)
	return true
}

// shortcutFromCache starts a shortcut without asking for the pod's first
// candidate, if that is known not to exist.
func (q *query) shortcutFromCache(now time.Time) bool {
	if q.resolver().config.Mode != contract.DNSShortcut {
		return false
	}
	w := q.planShortcut(now)
	if w == nil {
		return false
	}
	denial := w.recall(q.asked.name(), q.asked.qtype(), now)
	if denial == nil || denial.msg.Rcode != dns.RcodeNameError || len(denial.msg.Answer) > 0 || denial.isSigned() {
		return false
	}
	w.start(denial, now)
	return true
}

func (q *query) planShortcut(now time.Time) *walk {
	r := q.resolver()
	list := r.searchListOf(q.session.client)
	// A client that asks for a CNAME would take ours for the answer.
	if list.shortcut == nil || q.asked.qtype() == dns.TypeCNAME {
		return nil
	}
	base, first := q.asked.name().cut(list.suffixes[0])
	if !first || len(base) == 0 || q.isLaterStep(list, now) {
		return nil
	}
	return &walk{query: q, shortcut: true, namespace: list.namespace, base: base, ahead: list.shortcut, counts: &r.counts.shortcuts}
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
	r, asked := q.resolver(), q.asked.name()
	list := r.searchListOf(q.session.client)
	if asked.endsIn(arpa) || slices.ContainsFunc(list.suffixes, asked.endsIn) {
		return nil
	}
	// The shared suffixes are proof enough of a walk. Asking for the namespace's
	// too would send a pod that we take for another, just after its address was
	// reused, into that other's namespace.
	base, _ := asked.cut(root)
	if len(base) == 0 || q.hasWalked(base, r.shared, now) || q.hasWalked(base, list.own, now) {
		return nil
	}
	return &walk{query: q, namespace: list.namespace, base: base, ahead: list.suffixes, counts: &r.counts.retries}
}

// hasWalked reports whether the client has just tried base with each suffix.
func (q *query) hasWalked(base stem, suffixes []name, now time.Time) bool {
	for _, suffix := range suffixes {
		if step, fits := base.join(suffix); fits && !q.resolver().history.take(q.event(missed, step), now) {
			return false
		}
	}
	return len(suffixes) > 0
}
