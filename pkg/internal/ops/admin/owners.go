package admin

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Subject is an address whose pod and node are wanted. It is an endpoint's if Service is set, and otherwise a client's.
type Subject struct {
	// Service is "namespace/name", and may go on with ":port".
	Service string     `json:"service,omitempty"`
	Addr    netip.Addr `json:"address"`
	// At is when the client had the address, in Unix seconds. Zero means now.
	At int64 `json:"at,omitempty"`
}

// departures remembers the pods and endpoints that went away most recently, since an operator often looks into a
// failure after its pod has been deleted.
type departures struct{ recent, older map[Subject]departure }

// departure is the latest owner that an address has lost. It had the address at most from since to until, in Unix seconds.
type departure struct {
	owner        report.Owner
	since, until int64
}

const recentDepartures = 2048

func (d *departures) add(subject Subject, owner report.Owner) {
	since := d.find(subject).until
	if d.recent == nil || len(d.recent) >= recentDepartures {
		d.recent, d.older = map[Subject]departure{}, d.recent
	}
	d.recent[subject] = departure{owner, since, time.Now().Unix()}
}

func (d *departures) find(subject Subject) departure {
	subject.At = 0
	return cmp.Or(d.recent[subject], d.older[subject])
}

func ownerOf(owner *model.Owner) report.Owner {
	pod, node := owner.Names()
	return report.Owner{Pod: pod, Node: node}
}

// SetHost says what this node is called, and which addresses it has.
func (c *Catalog) SetHost(name string, addresses []netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.node, c.addresses = name, addresses
}

// SetNode implements model.Plane.
func (c *Catalog) SetNode(node *model.Node) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for addr, pod := range c.pods {
		if next := node.DNSClients[addr]; next.Namespace != pod.Namespace || next.Name != pod.Name {
			c.departed.add(Subject{Addr: addr}, c.clientOwner(addr))
		}
	}
	c.pods = node.DNSClients
	return nil
}

func (c *Catalog) noteDepartures(before, after *model.Service) {
	if before == nil {
		return
	}
	for i := range before.Ports {
		for _, endpoint := range before.Ports[i].Endpoints {
			if addr := endpoint.Addr.Addr(); endpoint.Owner != nil && findEndpoint(after, addr) == nil {
				c.departed.add(Subject{Service: before.Name.String(), Addr: addr}, ownerOf(endpoint.Owner))
			}
		}
	}
}

func findEndpoint(service *model.Service, addr netip.Addr) *model.Endpoint {
	if service == nil {
		return nil
	}
	for i := range service.Ports {
		endpoints := service.Ports[i].Endpoints
		at, found := slices.BinarySearchFunc(endpoints, addr,
			func(e model.Endpoint, addr netip.Addr) int { return e.Addr.Addr().Compare(addr) })
		if found {
			return &endpoints[at]
		}
	}
	return nil
}

// Owners returns one owner for each subject. A client on another node has none.
func (c *Catalog) Owners(subjects []Subject) []report.Owner {
	c.mu.Lock()
	defer c.mu.Unlock()
	owners := make([]report.Owner, len(subjects))
	for i, subject := range subjects {
		subject.Service, _, _ = strings.Cut(subject.Service, ":")
		namespace, name, _ := strings.Cut(subject.Service, "/")
		if endpoint := findEndpoint(c.services[model.ServiceName{Namespace: namespace, Name: name}],
			subject.Addr); endpoint != nil {
			owners[i] = ownerOf(endpoint.Owner)
		} else {
			owners[i] = c.otherOwner(subject)
		}
	}
	return owners
}

// otherOwner names a client, or an endpoint that has left its Service. A new pod may have the address by now.
func (c *Catalog) otherOwner(subject Subject) report.Owner {
	gone, present := c.departed.find(subject), c.clientOwner(subject.Addr)
	switch {
	case subject.Service != "":
		return cmp.Or(gone.owner, present)
	case subject.At == 0 || subject.At >= gone.until:
		return cmp.Or(present, gone.owner)
	case subject.At >= gone.since:
		return gone.owner
	}
	return report.Owner{}
}

func (c *Catalog) clientOwner(addr netip.Addr) report.Owner {
	if pod, found := c.pods[addr]; found {
		return report.Owner{Pod: pod.Namespace + "/" + pod.Name, Node: c.node}
	}
	if addr.IsLoopback() || slices.Contains(c.addresses, addr) {
		return report.Owner{Node: c.node}
	}
	return report.Owner{}
}

// podAddresses returns the addresses of the pod "namespace/name", if it is on this node.
func (c *Catalog) podAddresses(name string) []netip.Addr {
	c.mu.Lock()
	defer c.mu.Unlock()
	var addrs []netip.Addr
	for addr, pod := range c.pods {
		if pod.Namespace+"/"+pod.Name == name {
			addrs = append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}
