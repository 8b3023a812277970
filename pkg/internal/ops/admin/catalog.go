package admin

import (
	"net/netip"
	"sync"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Catalog is a model.Plane that remembers the Services for the tools. It keeps the same pointers as the other planes,
// so it must not modify them. The zero value is ready to use.
type Catalog struct {
	mu        sync.Mutex
	services  map[model.ServiceName]*model.Service
	node      string
	pods      map[netip.Addr]model.DNSClient
	addresses []netip.Addr
	departed  departures
}

// Prune implements model.Plane.
func (*Catalog) Prune() error { return nil }

// Apply implements model.Plane.
func (c *Catalog) Apply(services []*model.Service) []model.Failure {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.services == nil {
		c.services = make(map[model.ServiceName]*model.Service, len(services))
	}
	for _, service := range services {
		c.noteDepartures(c.services[service.Name], service)
		if len(service.Ports) == 0 {
			delete(c.services, service.Name)
		} else {
			c.services[service.Name] = service
		}
	}
	return nil
}

// UID returns a Service's UID, for the Event NeedPods. Only a Service with the annotation sluice/hold has one here.
func (c *Catalog) UID(name model.ServiceName) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if service := c.services[name]; service != nil {
		return service.UID
	}
	return ""
}

// endpoints lists the endpoints of the Services that Find returns.
func (c *Catalog) endpoints(name string) []Endpoint {
	endpoints := []Endpoint{}
	for _, service := range c.Find(name) {
		for _, port := range service.Ports {
			id := port.Key.ID()
			for _, e := range port.Endpoints {
				endpoints = append(endpoints, Endpoint{
					Port: id, Address: e.Addr.String(),
					Ready: e.Ready, Serving: e.Serving, Terminating: e.Terminating, OnNode: e.OnNode,
					Owner: ownerOf(e.Owner),
				})
			}
		}
	}
	return endpoints
}

// Find returns the Services that match name, which is "namespace/name", "namespace/", or empty for all.
func (c *Catalog) Find(name string) []*model.Service {
	c.mu.Lock()
	defer c.mu.Unlock()
	var found []*model.Service
	for _, service := range c.services {
		if name == "" || report.Selects(name, service.Name.String()) {
			found = append(found, service)
		}
	}
	return found
}
