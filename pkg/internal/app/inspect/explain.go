package inspect

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Explain says what eBPF would do with the first packet of a flow. If from is the zero Addr, the client is the node.
func (n *Node) Explain(
	ctx context.Context, protocol model.Protocol, from netip.Addr, to netip.AddrPort,
) (*report.Explanation, error) {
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
	e := &report.Explanation{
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
	e.Problem, e.Failing = problemOf(&found), map[string]report.Health{}
	for addr, health := range found.Health {
		e.Failing[addr.String()] = describeHealth(health)
	}
	e.Owners = n.ownersIn(ctx, &found, from)
	return e, err
}

func problemOf(e *datapath.Explanation) string {
	answers := func(addr netip.AddrPort) bool { return addr.IsValid() && e.Health[addr].Failures == 0 }
	switch {
	case e.Reason == datapath.StandingBy:
		return "sluice does not serve this node, and cannot tell what kube-proxy's rules will do"
	case e.Verdict != "relay" && e.Verdict != "direct", len(e.Endpoints) == 0:
		return ""
	case !slices.ContainsFunc(e.Endpoints, answers) && !answers(e.Choice):
		return "every endpoint is failing"
	}
	return ""
}

func (n *Node) ownersIn(ctx context.Context, e *datapath.Explanation, from netip.Addr) map[string]report.Owner {
	subjects, texts := []admin.Subject{{Addr: from}}, []string{from.String()}
	for _, addr := range slices.Concat(e.Endpoints, slices.Collect(maps.Keys(e.Health)), []netip.AddrPort{e.Choice}) {
		subjects, texts = append(subjects, admin.Subject{Service: e.Service, Addr: addr.Addr()}),
			append(texts, addr.String())
	}
	owners := map[string]report.Owner{}
	named, _ := n.owners(ctx, subjects) // The addresses say enough.
	for i, owner := range named {
		if owner != (report.Owner{}) {
			owners[texts[i]] = owner
		}
	}
	return owners
}

func ownSource(to netip.Addr) netip.Addr {
	if routes, err := netlink.RouteGet(to.AsSlice()); err == nil && len(routes) > 0 {
		if source, ok := netip.AddrFromSlice(routes[0].Src); ok {
			return source.Unmap()
		}
	}
	return model.FamilyOf(to).Unspecified()
}

// arrivalLink returns the link on which a packet from that address would arrive, or the zero value for an address of
// the node. For a bridge it returns the bridge's name, but the index of one of its veth ports.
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
