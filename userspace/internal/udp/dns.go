package udp

import (
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/dns"
)

// A flow is the dns.Link of its session. Leg 0 is the flow itself, and each
// further leg a branch of it in the kernel's table.

func (f *flow) ToClient(msg []byte) { f.server.send(f.Frontend, f.Client, msg, 0) }

func (f *flow) ToEndpoint(leg dns.Leg, msg []byte) bool {
	route := &f.Flow
	if leg > 0 {
		if route = f.branch(int(leg) - 1); route == nil {
			return false
		}
	}
	f.server.send(route.Source, route.Endpoint, msg, route.ID.Tag())
	return true
}

func (f *flow) Outrun(leg dns.Leg) {
	endpoint := f.Endpoint
	if leg > 0 && int(leg) <= len(f.branches) {
		endpoint = f.branches[leg-1].Endpoint
	}
	f.port.Failed(endpoint, f.server.loop.Now())
}

func (f *flow) legOf(endpoint netip.AddrPort) dns.Leg {
	return dns.Leg(1 + slices.IndexFunc(f.branches, func(b contract.Flow) bool { return b.Endpoint == endpoint }))
}

// branch returns a live branch, or nil. One that has expired or lost its
// endpoint is made anew.
func (f *flow) branch(index int) *contract.Flow {
	s := f.server
	if f.branches == nil {
		f.branches = make([]contract.Flow, dns.MaxLegs-1)
	}
	branch := &f.branches[index]
	if keepsFlows(f.spec, branch.Endpoint) {
		if found, err := s.config.Kernel.Find(model.UDP, branch.Endpoint, branch.Source); err == nil && found.ID == branch.ID {
			return branch
		}
	}
	s.cache.dropReturnPath(f, path{branch.Endpoint, branch.Source})
	*branch = contract.Flow{}
	tried := []netip.AddrPort{f.Endpoint}
	for _, other := range f.branches {
		tried = append(tried, other.Endpoint)
	}
	choice, found := f.port.Pick(f.Set, f.Client.Addr(), tried, s.loop.Now())
	if !found {
		return nil
	}
	var err error
	if *branch, err = s.config.Kernel.Branch(f.ID, choice.Endpoint); err != nil {
		return nil
	}
	s.cache.byEndpoint[path{branch.Endpoint, branch.Source}] = f
	return branch
}
