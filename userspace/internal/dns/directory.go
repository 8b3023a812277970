package dns

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/model"
)

// directory holds the Services as this node knows them. A reply about a Service's name is cached only if it
// agrees with them, and only until that Service changes. So it does not matter who hears of a change first,
// sluice or the DNS server.
type directory struct {
	services map[model.ServiceName]*model.Service
	// complete is false until all Services have been applied, and stale true while changes may be missed.
	complete, stale bool
}

func newDirectory() directory { return directory{services: map[model.ServiceName]*model.Service{}} }

func (c *cache) applyServices(services []*model.Service) {
	c.mu.Lock()
	defer c.mu.Unlock()
	changed := map[model.ServiceName]bool{}
	for _, service := range services {
		old := c.directory.services[service.Name]
		if len(service.Ports)+len(service.Foreign) == 0 && !service.Headless && service.ExternalName == "" {
			delete(c.directory.services, service.Name)
		} else {
			c.directory.services[service.Name] = service
		}
		if c.entries > 0 && !hasSameNames(old, c.directory.services[service.Name]) {
			changed[service.Name] = true
		}
	}
	if len(changed) > 0 {
		isChanged := func(name model.ServiceName) bool { return changed[name] }
		c.removeIf(func(e *entry) bool { return slices.ContainsFunc(e.services, isChanged) })
	}
}

func (c *cache) completeServices() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.directory.complete = true
}

func (c *cache) setStale(stale bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.directory.stale = stale
	if stale {
		c.removeIf(func(e *entry) bool { return len(e.services) > 0 })
	}
}

// hasSameNames reports whether two versions of a Service give the same DNS answers. Either may be nil.
func hasSameNames(a, b *model.Service) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.ExternalName == b.ExternalName && slices.EqualFunc(a.Ports, b.Ports, func(a, b model.Port) bool {
		// Readiness counts, because CoreDNS can be set to answer NXDOMAIN for a Service that has no ready endpoint.
		return a.Key == b.Key && clusterAddr(&a) == clusterAddr(&b) && hasReadyEndpoint(&a) == hasReadyEndpoint(&b)
	})
}

func clusterAddr(port *model.Port) netip.AddrPort { return port.Frontends[0].Addr }

func hasReadyEndpoint(port *model.Port) bool {
	return slices.ContainsFunc(port.Endpoints, func(e model.Endpoint) bool { return e.Ready })
}

// check follows a reply's chain of CNAMEs. It reports whether each name on it either lies outside the
// cluster or agrees with the directory, and returns the Services that they lie under.
func (d *directory) check(question message, reply *dns.Msg, domain string) (services []model.ServiceName, agrees bool) {
	owner := question.name().String()
	for range len(reply.Answer) + 1 {
		records := slices.DeleteFunc(slices.Clone(reply.Answer), func(record dns.RR) bool {
			return !strings.EqualFold(record.Header().Name, owner)
		})
		switch where, service, prefix := locate(owner, domain); where {
		case unwatched:
			return nil, false
		case underService:
			if !d.complete || d.stale || !agreesWith(d.services[service], prefix, question.qtype(), records, reply) {
				return nil, false
			}
			services = append(services, service)
		case elsewhere:
		}
		at := slices.IndexFunc(records, isOfType(dns.TypeCNAME))
		if at < 0 {
			return services, true
		}
		owner = dataOf(records[at])
	}
	return nil, false
}

// place classifies a name by how sluice can learn that its records have changed.
type place uint8

const (
	// elsewhere: only its TTL says when it may change.
	elsewhere place = iota
	underService
	// unwatched: it changes with pods, endpoints or namespaces of the whole cluster, which no node watches.
	unwatched
)

// locate returns, for a name under a Service, that Service and the labels before its own.
func locate(name, domain string) (place, model.ServiceName, []string) {
	name = "." + strings.ToLower(name)
	if strings.HasSuffix(name, ".arpa.") || strings.HasSuffix(name, ".pod."+domain+".") {
		return unwatched, model.ServiceName{}, nil
	}
	front, found := strings.CutSuffix(name, ".svc."+domain+".")
	// Treat NAME.NS.svc.OTHER as a Service's name too: a server may have a second domain, and the configured one may be
	// wrong. The exception is a name with the cluster domain in its middle, which is a Service's name to which a
	// resolver has appended a search suffix.
	if at := strings.LastIndex(name, ".svc."); !found && at >= 0 && !strings.Contains(name, "."+domain+".") {
		front, found = name[:at], true
	}
	if !found {
		return elsewhere, model.ServiceName{}, nil
	}
	labels := strings.Split(front, ".")[1:]
	// Older releases of CoreDNS treat the labels "*" and "any" as wildcards, which can match many Services.
	if len(labels) < 2 || slices.Contains(labels, "*") || slices.Contains(labels, "any") {
		return unwatched, model.ServiceName{}, nil
	}
	own := len(labels) - 2
	return underService, model.ServiceName{Namespace: labels[own+1], Name: labels[own]}, labels[:own]
}

// agreesWith reports whether the records of one name are what follows from the Service, which is nil if there is none.
func agreesWith(service *model.Service, prefix []string, qtype uint16, records []dns.RR, reply *dns.Msg) bool {
	switch {
	case service == nil:
		return len(records) == 0 && reply.Rcode == dns.RcodeNameError
	case service.ExternalName != "":
		return len(prefix) == 0 && len(records) == 1 && records[0].Header().Rrtype == dns.TypeCNAME &&
			dns.CanonicalName(dataOf(records[0])) == dns.CanonicalName(service.ExternalName)
	case len(service.Ports) == 0 || reply.Rcode != dns.RcodeSuccess:
		// A headless Service's records depend on its endpoints, and those of another proxy's Service on its ports. The
		// directory has neither, so it cannot check them.
		return false
	case len(prefix) == 0:
		return qtype != dns.TypeSRV && slices.Equal(addressesIn(records), clusterIPs(service, qtype))
	default:
		// Of the names under a Service, only a port's SRV name can be checked. The others belong to its endpoints.
		return qtype == dns.TypeSRV && len(records) == 1 && describesPort(service, prefix, records[0], reply.Extra)
	}
}

// addressesIn gives an invalid address for a record that is of another type.
func addressesIn(records []dns.RR) []netip.Addr {
	var addresses []netip.Addr
	for _, record := range records {
		address, _ := netip.ParseAddr(dataOf(record))
		addresses = append(addresses, address)
	}
	return addresses
}

// clusterIPs returns the Service's cluster IP of the family that an A or AAAA question asks for, or nil.
func clusterIPs(service *model.Service, qtype uint16) []netip.Addr {
	for i := range service.Ports {
		if ip := clusterAddr(&service.Ports[i]).Addr(); qtype == dns.TypeA && ip.Is4() || qtype == dns.TypeAAAA &&
			ip.Is6() {
			return []netip.Addr{ip}
		}
	}
	return nil
}

// describesPort checks the SRV record of _PORT._PROTOCOL, and the addresses that come with it.
func describesPort(service *model.Service, prefix []string, record dns.RR, extra []dns.RR) bool {
	srv, ok := record.(*dns.SRV)
	if !ok || !strings.HasPrefix(strings.ToLower(srv.Target), service.Name.Name+"."+service.Name.Namespace+".svc.") {
		return false
	}
	for _, other := range extra {
		rrtype := other.Header().Rrtype
		if rrtype != dns.TypeOPT && !slices.Equal(addressesIn([]dns.RR{other}), clusterIPs(service, rrtype)) {
			return false
		}
	}
	return slices.ContainsFunc(service.Ports, func(port model.Port) bool {
		labels := []string{"_" + port.Key.Name, "_" + strings.ToLower(port.Key.Protocol.String())}
		return slices.Equal(prefix, labels) && clusterAddr(&port).Port() == srv.Port
	})
}
