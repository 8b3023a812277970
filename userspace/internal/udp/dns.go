package udp

import (
	"net/netip"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/dnscache"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/dns"
)

// A flow is the dns.Link of its session. Leg 0 is the flow itself, and each
// further leg a branch of it in the kernel's table.

func (f *flow) isDNS() bool { return f.spec.DNS }

// followDNS gives the flow its session. isNew is true if conntrack does not know the flow yet.
func (f *flow) followDNS(isNew bool) {
	f.session, f.brief = f.server.dns.NewSession(f.Client.Addr(), f.Port, f), true
	if !f.FromNode {
		asker := dnscache.Asker{Link: f.Link, Client: f.Client.Addr(), Frontend: f.Frontend}
		f.session.UseCache(dns.Origin{Asker: asker, IsNew: isNew}, f)
	}
}

func (f *flow) AnsweredPod() bool {
	found, err := f.server.config.Kernel.Find(model.UDP, f.Client, f.Frontend)
	return err == nil && found.ID == f.ID && found.ReachedPod
}

func (f *flow) ToClient(msg []byte) { f.server.send(&f.Flow.ToClient, msg) }

func (f *flow) ToEndpoint(leg dns.Leg, msg []byte) bool {
	target := &f.Flow
	if leg > 0 {
		target = f.branch(int(leg) - 1)
		if target == nil {
			return false
		}
	}
	f.server.send(&target.ToEndpoint, msg)
	return true
}

func (f *flow) EndpointOf(leg dns.Leg) netip.AddrPort {
	if leg > 0 && int(leg) <= len(f.branches) {
		return f.branches[leg-1].Endpoint
	}
	return f.Endpoint
}

func (f *flow) Outrun(leg dns.Leg) {
	f.port.Failed(f.EndpointOf(leg), f.Client.Addr(), balance.Silence, f.server.loop.Now())
}

// legOf returns the leg that a reply came by, and its endpoint.
func (f *flow) legOf(reply path) (dns.Leg, netip.AddrPort) {
	for i := range f.branches {
		if branch := &f.branches[i]; back(&branch.ToEndpoint) == reply {
			return dns.Leg(i + 1), branch.Endpoint
		}
	}
	return 0, f.Endpoint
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
		route := &branch.ToEndpoint
		if found, err := s.config.Kernel.Find(model.UDP, route.To, route.From); err == nil && found.ID == branch.ID {
			return branch
		}
	}
	s.cache.dropReturnPath(f, back(&branch.ToEndpoint))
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
	if *branch, err = s.config.Kernel.Branch(&f.Flow, choice.Endpoint); err != nil {
		return nil
	}
	s.cache.byEndpoint[back(&branch.ToEndpoint)] = f
	return branch
}
