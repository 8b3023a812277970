package inspect

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
)

// Explanation is the report of `sluice explain`.
type Explanation struct {
	Protocol string `json:"protocol"`
	From     string `json:"from"`
	// Link is the one that the packet would come in on, or empty for the node's own.
	Link string `json:"link"`
	To   string `json:"to"`
	// Verdict is pass, reject, drop, relay or direct.
	Verdict string `json:"verdict"`
	Reason  string `json:"reason,omitempty"`
	Summary string `json:"summary"`
	// Service is empty when the destination is no frontend.
	Service    string    `json:"service,omitempty"`
	Kind       string    `json:"kind,omitempty"`
	Set        string    `json:"set,omitempty"`
	Endpoints  []string  `json:"endpoints"`
	Masquerade bool      `json:"masquerade"`
	Balancing  Balancing `json:"balancing,omitzero"`
	// Choice is the endpoint that the flow would get now, and ChoiceRule says how that was chosen.
	Choice     string `json:"choice,omitempty"`
	ChoiceRule string `json:"choiceRule,omitempty"`
}

// Explain says what eBPF would do with a first packet. Without from, it is the node's own.
func (n *Node) Explain(protocol model.Protocol, from netip.Addr, to netip.AddrPort) (*Explanation, error) {
	if n.kernel == nil {
		return nil, errNotSynced
	}
	var link netlink.LinkAttrs
	var err error
	switch {
	case !from.IsValid():
		from = ownSource(to.Addr())
	case from.Is4() != to.Addr().Is4():
		return nil, errors.New("--from must be of the same IP family as the destination")
	default:
		if link, err = arrivalLink(from); err != nil {
			return nil, err
		}
	}
	found, err := n.kernel.Explain(protocol, from, link.Index, to)
	e := &Explanation{
		Protocol: protocol.String(), From: from.String(), Link: link.Name, To: to.String(),
		Verdict: found.Verdict, Reason: string(found.Reason), Summary: summarize(found),
		Service: found.Service, Endpoints: addrTexts(found.Endpoints), Masquerade: found.Masquerade,
	}
	if found.Service != "" {
		e.Kind, e.Set = found.Kind.String(), found.Set.String()
		e.Balancing = describeBalancing(found.Balancing)
	}
	if found.Choice.IsValid() {
		e.Choice, e.ChoiceRule = found.Choice.String(), describeChoice(found)
	}
	return e, err
}

func ownSource(to netip.Addr) netip.Addr {
	if routes, err := netlink.RouteGet(to.AsSlice()); err == nil && len(routes) > 0 {
		if source, ok := netip.AddrFromSlice(routes[0].Src); ok {
			return source.Unmap()
		}
	}
	return model.FamilyOf(to).Unspecified()
}

// arrivalLink returns zeros for an address of the node. Any port stands for its bridge.
func arrivalLink(from netip.Addr) (none netlink.LinkAttrs, err error) {
	routes, err := netlink.RouteGet(from.AsSlice())
	if err != nil || len(routes) == 0 {
		return none, fmt.Errorf("--from: this node has no route to %s: %w", from, err)
	}
	if routes[0].Type == unix.RTN_LOCAL {
		return none, nil
	}
	links, err := netlink.LinkList()
	index, name := routes[0].LinkIndex, ""
	for _, link := range links {
		if link.Attrs().Index == routes[0].LinkIndex {
			name = link.Attrs().Name
		}
		if link.Attrs().MasterIndex == routes[0].LinkIndex && link.Type() == "veth" {
			index = link.Attrs().Index
		}
	}
	return netlink.LinkAttrs{Index: index, Name: name}, err
}

func summarize(e datapath.Explanation) string {
	why := e.Reason.Describe()
	if e.Reason == datapath.NoLocalEndpoints {
		policy := "externalTrafficPolicy"
		if e.Kind == model.ClusterIP {
			policy = "internalTrafficPolicy"
		}
		why = policy + " is Local and this node has no endpoint"
	}
	if e.Verdict == "relay" && len(e.Endpoints) == 0 {
		return "held: the Service has no usable endpoint, and asks that connections wait for one"
	}
	words := map[string][2]string{
		"pass":   {"untouched", "no Service has this address and port"},
		"reject": {"refused"},
		"drop":   {"dropped"},
		"relay":  {"relayed", "Go picks an endpoint, and hands the flow to the kernel if it lives on"},
		"direct": {"direct", "that is the Service's lane (`sluice services` says why)"},
	}[e.Verdict]
	if why == "" {
		why = words[1]
	}
	return words[0] + ": " + why
}

// OK implements Report.
func (e *Explanation) OK() bool { return e.Verdict != "reject" && e.Verdict != "drop" }

// WriteText implements Report.
func (e *Explanation) WriteText(t *Table) {
	t.Row(e.Summary)
	origin := "on this node"
	if e.Link != "" {
		origin = "by " + e.Link
	}
	t.Row("  Packet:", fmt.Sprintf("%s from %s %s to %s", e.Protocol, e.From, origin, e.To))
	if e.Service != "" {
		t.Row("  Service:", e.Service+", by its "+e.Kind)
	}
	if e.Verdict == "relay" || e.Verdict == "direct" {
		t.Row("  Endpoints:", abridge(e.Endpoints, 8)+" (the "+e.Set+" set)")
		t.Row("  Balancing:", e.Balancing.String())
		if e.Choice != "" {
			t.Row("  Choice:", e.Choice+" ("+e.ChoiceRule+")")
		}
		t.Row("  They see:", map[bool]string{true: "an address of this node", false: "the client's address, unless one is the client itself"}[e.Masquerade])
	}
}
