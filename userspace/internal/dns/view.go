package dns

import (
	"net/netip"
	"slices"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// maxSuffixes is where the kubelet cuts a search list.
const maxSuffixes = 32

// arpa holds the reverse zones, whose names no resolver searches for.
var arpa = toName("arpa")

// view is the cluster domain and each client's search list, at one moment. It never changes.
type view struct {
	domain  contract.Domain
	clients map[netip.Addr]model.DNSClient
	// shared holds the two suffixes that every namespace has: svc.DOMAIN and DOMAIN.
	shared []name
	pods   map[netip.Addr]*searchList
	// stranger is the search list of a client that is no known pod.
	stranger *searchList
}

// searchList is what sluice tries for one client. It is empty if the client gets no walks.
type searchList struct {
	// suffixes is the list to try on a name of one label, and dotted the list for a name of several.
	suffixes, dotted []name
	// shortcut holds the steps of the pod's own walk after its first: the other
	// suffixes, then the bare name. It is nil unless shortcuts apply to the client.
	shortcut []name
}

func newView(config contract.DNSConfig, domain contract.Domain, clients map[netip.Addr]model.DNSClient) *view {
	config.ClusterDomain = domain.Name
	v := &view{
		domain: domain, clients: clients, shared: clusterSuffixes(config, ""),
		pods: make(map[netip.Addr]*searchList, len(clients)), stranger: &searchList{},
	}
	if !config.Mode.On() || domain.State == contract.DomainAbsent {
		return v
	}
	v.stranger = newSearchList(config, config.DefaultNamespace, nil)
	for addr, client := range clients {
		// A pod that has asked for another search list must not be given the cluster's.
		list := &searchList{}
		if client.ClusterSearch {
			list = newSearchList(config, client.Namespace, client.Searches)
		}
		if config.Mode == contract.DNSShortcut && len(list.suffixes) > 0 {
			list.shortcut = slices.Concat(list.suffixes[1:], []name{root})
		}
		v.pods[addr] = list
	}
	return v
}

func newSearchList(config contract.DNSConfig, namespace string, own []string) *searchList {
	suffixes := toNames(config.Suffixes(namespace, own...))
	list := &searchList{suffixes: suffixes[:min(len(suffixes), maxSuffixes)]}
	// A name of several labels gets only the cluster's suffixes. A wildcard record under one of the node's or the pod's
	// would make every mistyped name resolve.
	list.dotted = clusterSuffixes(config, namespace)
	if config.AllSuffixes {
		list.dotted = list.suffixes
	}
	return list
}

func clusterSuffixes(config contract.DNSConfig, namespace string) []name {
	return toNames(contract.DNSConfig{ClusterDomain: config.ClusterDomain}.Suffixes(namespace))
}

func toNames(domains []string) []name {
	names := make([]name, len(domains))
	for i, domain := range domains {
		names[i] = toName(domain)
	}
	return names
}

func (v *view) searchListOf(client netip.Addr) *searchList {
	if list, known := v.pods[client]; known {
		return list
	}
	return v.stranger
}

// mayWalk is true of an ordinary lookup of addresses or of a service. For any other
// question, such as one that a validator or a certificate authority asks, a made-up CNAME is a wrong answer.
func mayWalk(asked message) bool {
	qtype := asked.qtype()
	return (qtype == dns.TypeA || qtype == dns.TypeAAAA || qtype == dns.TypeSRV) &&
		asked.flags()&flagRecursionDesired != 0 && !asked.wantsDNSSEC()
}

// retrySuffixes returns those to try if the name does not exist.
func (l *searchList) retrySuffixes(asked message) []name {
	about := asked.name()
	if !mayWalk(asked) || about.equal(root) || about.endsIn(arpa) || slices.ContainsFunc(l.suffixes, about.endsIn) {
		return nil
	}
	if about.isSingleLabel() {
		return l.suffixes
	}
	return l.dotted
}

// shortcutBase returns the name that the pod looks for, if the question could be the first step of its walk.
func (l *searchList) shortcutBase(asked message) stem {
	if l.shortcut == nil || !mayWalk(asked) {
		return nil
	}
	if base, first := asked.name().cut(l.suffixes[0]); first {
		return base
	}
	return nil
}

// mustSee reports whether the relay must see each use of the reply, because it could start a walk or be evidence of the
// client's own. Such a reply is kept out of eBPF's map, where a hit would never reach the relay.
func (l *searchList) mustSee(asked message, reply []byte) bool {
	return isDenial(reply) && len(l.retrySuffixes(asked)) > 0 || isEmpty(reply) && len(l.shortcutBase(asked)) > 0
}
