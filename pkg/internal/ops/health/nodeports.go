package health

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"sync"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/httpd"
)

// NodePorts is the plane that serves each Service's healthCheckNodePort, on the
// addresses that serve NodePorts.
type NodePorts struct {
	tracker *Tracker
	serve   func(map[netip.AddrPort]httpd.Site)

	mu        sync.Mutex
	node      *model.Node
	addresses []netip.Addr
	checks    map[model.ServiceName]check
}

// check is what one Service tells its load balancer.
type check struct {
	port uint16
	// local counts the ready endpoints on this node, in each of the Service's families.
	local map[model.Family]int
}

// NewNodePorts returns a plane that calls serve with all its sites whenever one changes.
func NewNodePorts(tracker *Tracker, serve func(map[netip.AddrPort]httpd.Site)) *NodePorts {
	return &NodePorts{tracker: tracker, serve: serve, node: &model.Node{}, checks: map[model.ServiceName]check{}}
}

// SetAddresses gives the node's own addresses. It may be called from any goroutine.
func (n *NodePorts) SetAddresses(addresses []netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !slices.Equal(n.addresses, addresses) {
		n.addresses = addresses
		n.publish()
	}
}

// SetNode implements model.Plane.
func (n *NodePorts) SetNode(node *model.Node) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	changed := !slices.Equal(n.node.NodePortRanges, node.NodePortRanges)
	n.node = node
	if changed {
		n.publish()
	}
	return nil
}

// Apply implements model.Plane. It never fails, because the httpd.Pool behind serve retries a port that is taken.
func (n *NodePorts) Apply(services []*model.Service) []model.Failure {
	n.mu.Lock()
	defer n.mu.Unlock()
	changed := false
	for _, service := range services {
		old, had := n.checks[service.Name]
		if service.HealthCheckPort == 0 {
			delete(n.checks, service.Name)
			changed = changed || had
			continue
		}
		next := checkOf(service)
		n.checks[service.Name] = next
		changed = changed || old.port != next.port || !maps.Equal(old.local, next.local)
	}
	if changed {
		n.publish()
	}
	return nil
}

// Prune implements model.Plane. An earlier daemon leaves nothing here.
func (*NodePorts) Prune() error { return nil }

func checkOf(service *model.Service) check {
	local := map[model.Family]int{}
	counted := map[netip.Addr]bool{}
	for _, port := range service.Ports {
		count := local[port.Key.Family]
		for _, endpoint := range port.Endpoints {
			if addr := endpoint.Addr.Addr(); endpoint.InLocal && endpoint.Ready && !counted[addr] {
				counted[addr] = true
				count++
			}
		}
		local[port.Key.Family] = count
	}
	return check{port: service.HealthCheckPort, local: local}
}

// publish passes all the health checks to serve. If two Services claim one port, the first by name gets it.
func (n *NodePorts) publish() {
	addresses := map[model.Family][]netip.Addr{}
	for _, family := range model.Families() {
		addresses[family] = n.listenAddresses(family)
	}
	sites := map[netip.AddrPort]httpd.Site{}
	for _, name := range slices.Backward(slices.SortedFunc(maps.Keys(n.checks), compareNames)) {
		check := n.checks[name]
		for family, local := range check.local {
			site := httpd.Site{
				Name: "the health check of " + name.String(), Handler: answer{n.tracker, name, local}, OneFamily: true,
			}
			for _, addr := range addresses[family] {
				sites[netip.AddrPortFrom(addr, check.port)] = site
			}
			if other := n.otherWildcard(family, addresses[family]); other.IsValid() && len(check.local) == 1 {
				sites[netip.AddrPortFrom(other, check.port)] = site
			}
		}
	}
	n.serve(sites)
}

// otherWildcard returns the other family's unspecified address, if family is served on all addresses and the node is
// dual-stack. kube-proxy's wildcard socket accepts both families, and some load balancers rely on that.
func (n *NodePorts) otherWildcard(family model.Family, served []netip.Addr) netip.Addr {
	at := slices.IndexFunc(n.addresses, func(addr netip.Addr) bool { return model.FamilyOf(addr) != family })
	if at < 0 || !slices.Contains(served, family.Unspecified()) {
		return netip.Addr{}
	}
	return model.FamilyOf(n.addresses[at]).Unspecified()
}

func compareNames(a, b model.ServiceName) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

func (n *NodePorts) listenAddresses(family model.Family) []netip.Addr {
	if slices.Contains(n.node.NodePortRanges, netip.PrefixFrom(family.Unspecified(), 0)) {
		return []netip.Addr{family.Unspecified()}
	}
	return slices.DeleteFunc(slices.Clone(n.addresses), func(addr netip.Addr) bool {
		// An IPv6 link-local address cannot be bound without its link.
		return model.FamilyOf(addr) != family || addr.Is6() && addr.IsLinkLocalUnicast() || !n.node.ServesNodePorts(addr)
	})
}

// answer serves one Service's health check in one family, on any path.
type answer struct {
	tracker *Tracker
	service model.ServiceName
	local   int
}

const answerBody = `{
	"service": {
		"namespace": %s,
		"name": %s
	},
	"localEndpoints": %d,
	"serviceProxyHealthy": %t
}`

func (a answer) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	healthy := a.tracker.Report().Healthy
	setContentType(w, "application/json")
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(a.local))
	w.WriteHeader(statusCode(healthy && a.local > 0))
	_, _ = fmt.Fprintf(w, answerBody, jsonString(a.service.Namespace), jsonString(a.service.Name), a.local, healthy)
}

func jsonString(text string) []byte {
	quoted, _ := json.Marshal(text) //nolint:errchkjson // a string always encodes
	return quoted
}
