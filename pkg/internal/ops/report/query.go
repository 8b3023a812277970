package report

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// ServiceQuery selects Services. A zero field selects all.
type ServiceQuery struct {
	// Service is "namespace/name" or "namespace/". Pod has the same form, and must match one of the endpoints.
	Service, Pod string
	// Address is that of a frontend or an endpoint.
	Address netip.Addr
}

// ParseServiceQuery reads the argument of `sluice services`, and its flag --pod.
func ParseServiceQuery(argument, pod string) ServiceQuery {
	if addr, err := netip.ParseAddr(argument); err == nil {
		return ServiceQuery{Address: addr.Unmap(), Pod: Qualify(pod)}
	}
	return ServiceQuery{Service: Qualify(argument), Pod: Qualify(pod)}
}

// IsNarrow reports whether the query is for one thing, and not for a namespace or for all.
func (q ServiceQuery) IsNarrow() bool {
	isName := func(selector string) bool { return selector != "" && !strings.HasSuffix(selector, "/") }
	return isName(q.Service) || isName(q.Pod) || q.Address.IsValid()
}

// Admits reports whether the query selects the port.
func (q ServiceQuery) Admits(port *Port) bool {
	isAt := func(address string) bool {
		addr, err := netip.ParseAddrPort(address)
		return err == nil && addr.Addr() == q.Address
	}
	hasAddress := !q.Address.IsValid() ||
		slices.ContainsFunc(port.Frontends, func(f Frontend) bool { return isAt(f.Address) }) ||
		slices.ContainsFunc(port.Endpoints, func(e Endpoint) bool { return isAt(e.Address) })
	hasPod := q.Pod == "" || slices.ContainsFunc(port.Endpoints, func(e Endpoint) bool { return Selects(q.Pod, e.Pod) })
	return Selects(q.Service, port.Service) && hasAddress && hasPod
}

func (q ServiceQuery) String() string {
	var parts []string
	if q.Service != "" {
		parts = append(parts, strconv.Quote(q.Service))
	}
	if q.Address.IsValid() {
		parts = append(parts, "with the address "+q.Address.String())
	}
	if q.Pod != "" {
		parts = append(parts, "with the pod "+strconv.Quote(q.Pod))
	}
	return strings.Join(parts, " ")
}
