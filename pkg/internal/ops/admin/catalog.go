package admin

import (
	"sync"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Catalog is a model.Plane that remembers the Services for the tools. It shares
// the values with the other planes. The zero value is ready to use.
type Catalog struct {
	mu       sync.Mutex
	services map[model.ServiceName]*model.Service
}

// SetNode implements model.Plane.
func (*Catalog) SetNode(*model.Node) error { return nil }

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
		if len(service.Ports) == 0 {
			delete(c.services, service.Name)
		} else {
			c.services[service.Name] = service
		}
	}
	return nil
}

// UID returns that of a Service which holds connections.
func (c *Catalog) UID(name model.ServiceName) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if service := c.services[name]; service != nil {
		return service.UID
	}
	return ""
}

// endpoints lists those of the named Service, or of all when name is empty.
func (c *Catalog) endpoints(name string) []Endpoint {
	endpoints := []Endpoint{}
	for _, service := range c.find(name) {
		for _, port := range service.Ports {
			id := port.Key.ID()
			for _, e := range port.Endpoints {
				endpoints = append(endpoints, Endpoint{
					Port: id, Address: e.Addr.String(),
					Ready: e.Ready, Serving: e.Serving, Terminating: e.Terminating, OnNode: e.OnNode,
				})
			}
		}
	}
	return endpoints
}

func (c *Catalog) find(name string) []*model.Service {
	c.mu.Lock()
	defer c.mu.Unlock()
	var found []*model.Service
	for _, service := range c.services {
		if name == "" || service.Name.String() == name {
			found = append(found, service)
		}
	}
	return found
}
