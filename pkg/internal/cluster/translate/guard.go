package translate

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// guard knows which of the node's addresses NetworkPolicies isolate. Policy
// engines filter forwarded packets, and relayed ones are not forwarded, so flows
// of those addresses must go direct. The zero value is a cluster with no policy.
type guard struct {
	active bool
	// known holds the addresses of the node and of its pods.
	known    map[netip.Addr]isolation
	podCIDRs []netip.Prefix
}

type isolation struct {
	ingress, egress bool
	// pod is false for the node's own addresses, which no policy selects.
	pod bool
}

func newGuard(node *object.Node, pods map[object.Key]*object.Pod, policies map[object.Key]*object.Policy) guard {
	if len(policies) == 0 {
		return guard{}
	}
	byNamespace := map[string][]*object.Policy{}
	for key, policy := range policies {
		byNamespace[key.Namespace] = append(byNamespace[key.Namespace], policy)
	}
	known := map[netip.Addr]isolation{}
	for _, addr := range node.Addrs {
		known[addr] = isolation{}
	}
	for key, pod := range pods {
		for _, addr := range pod.Addrs {
			// Two pods may claim one address just after it was reused. Both count.
			known[addr] = known[addr].with(pod, byNamespace[key.Namespace])
		}
	}
	return guard{active: true, known: known, podCIDRs: node.PodCIDRs}
}

func (i isolation) with(pod *object.Pod, policies []*object.Policy) isolation {
	if pod.HostNetwork {
		return i
	}
	i.pod = true
	for _, policy := range policies {
		if policy.Selector.Matches(pod.Labels) {
			i.ingress = i.ingress || policy.Ingress
			i.egress = i.egress || policy.Egress
		}
	}
	return i
}

// freeClients returns the addresses of the pods that no egress policy selects.
func (g guard) freeClients() []netip.Addr {
	var free []netip.Addr
	for addr, isolated := range g.known {
		if isolated.pod && !isolated.egress {
			free = append(free, addr)
		}
	}
	slices.SortFunc(free, netip.Addr.Compare)
	return free
}

// isolates reports whether an ingress policy may select the endpoint's pod on
// this node. A local address whose pod is unknown counts as selected.
func (g guard) isolates(endpoint object.Endpoint) bool {
	if endpoint.Runs == object.Elsewhere {
		return false
	}
	if isolated, found := g.known[endpoint.Addr]; found {
		return isolated.ingress
	}
	return endpoint.Runs == object.Here || anyContains(g.podCIDRs, endpoint.Addr)
}

// Guards reports whether relaying to one of the slices' endpoints could bypass
// an ingress policy.
func (v *View) Guards(from []*object.Slice) bool {
	return v.guard.active && anyEndpoint(from, v.guard.isolates)
}

// GuardsAlike reports whether Guards answers the same in both views, whatever it is asked.
func (v *View) GuardsAlike(other *View) bool {
	a, b := v.guard, other.guard
	return a.active == b.active && maps.Equal(a.known, b.known) && slices.Equal(a.podCIDRs, b.podCIDRs)
}

// MayRunHere reports whether Guards can be true of the slices in any view.
func MayRunHere(from []*object.Slice) bool {
	return anyEndpoint(from, func(endpoint object.Endpoint) bool { return endpoint.Runs != object.Elsewhere })
}

func anyEndpoint(from []*object.Slice, matches func(object.Endpoint) bool) bool {
	return slices.ContainsFunc(from, func(slice *object.Slice) bool { return slices.ContainsFunc(slice.Endpoints, matches) })
}

func anyContains(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(prefix netip.Prefix) bool { return prefix.Contains(addr) })
}
