package hostnet

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/sluice-proxy/sluice/internal/model"
)

// demand holds what a Host needs of the model to work out its routes: the node's IPs, the Service ranges and the
// frontends' addresses.
type demand struct {
	mu       sync.Mutex
	ips      []netip.Addr
	ranges   []netip.Prefix
	services map[model.ServiceName][]netip.Prefix
	// complete is true once every Service has been applied.
	complete bool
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
		d.services = map[model.ServiceName][]netip.Prefix{}
	}
	for _, service := range services {
		targets := targetsOf(service)
		changed = changed || !slices.Equal(d.services[service.Name], targets)
		if len(targets) == 0 {
			delete(d.services, service.Name)
		} else {
			d.services[service.Name] = targets
		}
	}
	return changed && d.complete
}

// targetsOf returns the addresses of a Service's frontends.
func targetsOf(service *model.Service) []netip.Prefix {
	var targets []netip.Prefix
	for i := range service.Ports {
		port := &service.Ports[i]
		for _, frontend := range port.Frontends {
			if frontend.Kind == model.NodePort {
				continue
			}
			addr := frontend.Addr.Addr()
			targets = append(targets, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	slices.SortFunc(targets, netip.Prefix.Compare)
	return slices.Compact(targets)
}

func (d *demand) setComplete() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.complete = true
}

func (d *demand) isComplete() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.complete
}

func (d *demand) nodeIPs() []netip.Addr {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.ips
}

// visit calls f for the Service ranges, and for each target outside them.
func (d *demand) visit(f func(netip.Prefix)) (complete bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, prefix := range d.ranges {
		f(prefix.Masked())
	}
	for _, targets := range d.services {
		for _, t := range targets {
			if !slices.ContainsFunc(d.ranges, func(p netip.Prefix) bool { return p.Contains(t.Addr()) }) {
				f(t)
			}
		}
	}
	return d.complete
}
