package hostnet

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"

	"github.com/sluice-proxy/sluice/internal/model"
)

// target is traffic that belongs to Services: all that goes to a prefix, or
// with a protocol and port only that.
type target struct {
	to       netip.Prefix
	protocol model.Protocol
	port     uint16
}

// compare puts the widest targets first.
func (t target) compare(other target) int {
	return cmp.Or(cmp.Compare(t.to.Bits(), other.to.Bits()), t.to.Addr().Compare(other.to.Addr()),
		cmp.Compare(t.protocol, other.protocol), cmp.Compare(t.port, other.port))
}

// demand is the little that a Host needs of the model.
type demand struct {
	mu       sync.Mutex
	ips      []netip.Addr
	ranges   []netip.Prefix
	services map[model.ServiceName][]target
	// complete is true once every Service has been applied.
	complete bool
	// relayedIPv4 is true once any IPv4 port has had the relay lane.
	relayedIPv4 bool
}

func (d *demand) setNode(node *model.Node) (changed bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	changed = !slices.Equal(d.ips, node.IPs) || !slices.Equal(d.ranges, node.ServiceRanges)
	d.ips, d.ranges = slices.Clone(node.IPs), slices.Clone(node.ServiceRanges)
	return changed
}

// setServices reports whether routes may have to change now. Until the state is
// complete they wait, so that a cold start works them out once.
func (d *demand) setServices(services []*model.Service) (changed bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.services == nil {
		d.services = map[model.ServiceName][]target{}
	}
	for _, service := range services {
		targets := targetsOf(service)
		changed = changed || !slices.Equal(d.services[service.Name], targets)
		if !d.relayedIPv4 && slices.ContainsFunc(service.Ports, isRelayedIPv4) {
			d.relayedIPv4, changed = true, true
		}
		if len(targets) == 0 {
			delete(d.services, service.Name)
		} else {
			d.services[service.Name] = targets
		}
	}
	return changed && d.complete
}

func isRelayedIPv4(port model.Port) bool {
	return port.Lane == model.Relay && port.Key.Family == model.IPv4
}

func (d *demand) needsIPv4Rules() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.relayedIPv4
}

func targetsOf(service *model.Service) []target {
	var targets []target
	for i := range service.Ports {
		port := &service.Ports[i]
		for _, frontend := range port.Frontends {
			if frontend.Kind == model.NodePort {
				continue
			}
			addr := frontend.Addr.Addr()
			t := target{to: netip.PrefixFrom(addr, addr.BitLen())}
			if frontend.Kind != model.ClusterIP { // the address's other ports are someone else's
				t.protocol, t.port = port.Key.Protocol, frontend.Addr.Port()
			}
			targets = append(targets, t)
		}
	}
	slices.SortFunc(targets, target.compare)
	return slices.Compact(targets)
}

func (d *demand) setComplete() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.complete = true
}

func (d *demand) nodeIPs() []netip.Addr {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.ips
}

// visit calls f for the Service ranges, and for each target outside them.
func (d *demand) visit(f func(target)) (complete bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, prefix := range d.ranges {
		f(target{to: prefix.Masked()})
	}
	for _, targets := range d.services {
		for _, t := range targets {
			if !slices.ContainsFunc(d.ranges, func(p netip.Prefix) bool { return p.Contains(t.to.Addr()) }) {
				f(t)
			}
		}
	}
	return d.complete
}
