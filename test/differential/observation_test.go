package differential

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice-proxy/sluice/test/lab"
)

// observation is all that is compared of one flow. It holds nothing that differs by chance between two runs.
type observation struct {
	outcome lab.Outcome
	// progress says how far a flow came before it failed.
	progress string
	// source is the client as the endpoint saw it.
	source                 string
	clientMSS, endpointMSS int
	// links are those by which the client's packets left the node for the endpoint.
	links   string
	entries string
}

func (o observation) String() string {
	return fmt.Sprintf("%s%s; endpoint saw [%s]; MSS told to client %d, to endpoint %d; left by [%s]; conntrack [%s]",
		o.outcome, o.progress, o.source, o.clientMSS, o.endpointMSS, o.links, o.entries)
}

// differences names the parts in which two observations differ.
func (o observation) differences(other observation) []string {
	var parts []string
	note := func(part string, differs bool) {
		if differs {
			parts = append(parts, part)
		}
	}
	note("outcome", o.outcome != other.outcome || o.progress != other.progress)
	note("source", o.source != other.source)
	note("MSS", o.clientMSS != other.clientMSS || o.endpointMSS != other.endpointMSS)
	note("link", o.links != other.links)
	note("conntrack", o.entries != other.entries)
	return parts
}

// traces are what the flows of one rule set have left on the node and on its links.
type traces struct {
	entries []entry
	links   map[string]map[tuple]bool
}

// observe picks out the traces of one flow, whose Service has the given endpoint.
func (tr traces) observe(f *flow, endpoint netip.AddrPort) observation {
	o := observation{outcome: f.outcome, clientMSS: f.clientMSS, endpointMSS: f.endpointMSS}
	if f.outcome != lab.Answered && (f.connected || f.answers > 0) {
		o.progress = fmt.Sprintf(" in round trip %d", f.answers+1)
	}
	// Masquerading picks ports at random, so all that counts is whether a port is the client's.
	name := func(end netip.AddrPort) string {
		switch end.Port() {
		case f.source.Port():
			return fmt.Sprint(end.Addr(), " own port")
		case f.destination.Port(), endpoint.Port():
			return fmt.Sprint(end.Addr(), " ", end.Port())
		}
		return fmt.Sprint(end.Addr(), " other port")
	}

	var sources, entries, links []string
	legs := []tuple{f.tuple, {f.protocol, f.source, endpoint}}
	for _, source := range f.seenAs {
		sources = append(sources, name(source))
		legs = append(legs, tuple{f.protocol, source, endpoint})
	}
	for _, e := range tr.entries {
		if e.tracks(legs) {
			entries = append(entries, e.describe(name))
			// If no answer came, only conntrack knows what the request was translated to.
			legs = append(legs, e.reply.reversed())
		}
	}
	for link, seen := range tr.links {
		if slices.ContainsFunc(legs, func(leg tuple) bool { return seen[leg] }) {
			links = append(links, link)
		}
	}
	slices.Sort(entries)
	slices.Sort(links)
	o.source, o.entries, o.links = strings.Join(sources, ", "), strings.Join(entries, " | "), strings.Join(links, ", ")
	return o
}

// tracks reports whether the entry matches packets of any of the legs, whichever end it takes for the client.
func (e entry) tracks(legs []tuple) bool {
	return slices.ContainsFunc(legs, func(leg tuple) bool {
		return leg == e.original || leg == e.reply || leg == e.original.reversed() || leg == e.reply.reversed()
	})
}

func (e entry) describe(name func(netip.AddrPort) string) string {
	text := fmt.Sprintf("%s > %s, reply %s > %s",
		name(e.original.source), name(e.original.destination), name(e.reply.source), name(e.reply.destination))
	if e.status&statusDNAT != 0 {
		text += ", dnat"
	}
	if e.status&statusSNAT != 0 {
		text += ", snat"
	}
	if e.mark != 0 {
		text += fmt.Sprintf(", mark %#x", e.mark)
	}
	if e.originalZone != 0 || e.replyZone != 0 {
		text += fmt.Sprintf(", zones %d and %d", e.originalZone, e.replyZone)
	}
	return text
}
