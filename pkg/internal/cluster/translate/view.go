package translate

import (
	"net/netip"
	"slices"
	"unique"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// Surroundings are the objects that belong to no one Service.
type Surroundings struct {
	// Node is nil while the node has no object.
	Node         *object.Node
	Pods         map[object.Key]*object.Pod
	ServiceCIDRs map[object.Key]*object.ServiceCIDR
	// ServicesStale is true while the source may be missing changes.
	ServicesStale bool
}

// View is the cluster as one node sees it at one moment.
type View struct {
	// Node holds the decisions for the whole node.
	Node *model.Node

	settings *Settings
	zone     unique.Handle[string]
	// direct is true when the Node's annotation turns the relay off.
	direct bool
}

// NewView works out the settings that apply to the whole node. It keeps no reference to the maps of its argument.
func NewView(settings *Settings, around Surroundings) *View {
	node := around.Node
	if node == nil {
		node = &object.Node{}
	}
	view := &View{
		settings: settings,
		direct:   laneWish(node.Lane) == DirectLane,
	}
	if node.Zone != "" {
		view.zone = unique.Make(node.Zone)
	}
	ips := primaryIPs(settings.BindAddress, node)
	view.Node = &model.Node{
		IPs:                ips,
		Pods:               podDetector(settings, node),
		MasqueradeAll:      settings.MasqueradeAll,
		NodePortRanges:     settings.NodePortAddresses.resolve(ips),
		LocalhostNodePorts: settings.LocalhostNodePorts,
		ServiceRanges:      serviceRanges(around.ServiceCIDRs),
		DropUnallocated:    settings.DropUnallocated,
	}
	view.Node.DNSClients, view.Node.ServicesStale = dnsClients(around.Pods), around.ServicesStale
	return view
}

// Agrees reports whether the two views translate every Service alike.
func (v *View) Agrees(other *View) bool {
	return v.zone == other.zone && v.direct == other.direct && slices.Equal(v.Node.IPs, other.Node.IPs)
}

// primaryIPs returns the first address of each family, IPv4 first.
func primaryIPs(bind netip.Addr, node *object.Node) []netip.Addr {
	candidates := node.Addrs
	bind = bind.Unmap()
	if bind.IsValid() && !bind.IsUnspecified() {
		candidates = slices.Concat([]netip.Addr{bind}, candidates)
	}
	var ips []netip.Addr
	for _, family := range model.Families() {
		if addr, found := firstOf(family, candidates); found {
			ips = append(ips, addr)
		}
	}
	return ips
}

func podDetector(settings *Settings, node *object.Node) model.PodDetector {
	switch settings.DetectLocal {
	case ByNodeCIDR:
		return model.PodDetector{Ranges: node.PodCIDRs}
	case ByBridge:
		return model.PodDetector{Bridge: settings.Bridge}
	case ByInterfacePrefix:
		return model.PodDetector{InterfacePrefix: settings.InterfacePrefix}
	default:
		return model.PodDetector{Ranges: settings.ClusterCIDRs}
	}
}

func serviceRanges(cidrs map[object.Key]*object.ServiceCIDR) []netip.Prefix {
	var ranges []netip.Prefix
	for _, cidr := range cidrs {
		ranges = append(ranges, cidr.Ranges...)
	}
	slices.SortFunc(ranges, netip.Prefix.Compare)
	return slices.Compact(ranges)
}

// dnsClients maps each pod address to its DNS settings. Just after an address is reused, two pods may have it. If their
// settings differ it is left out, since no completion is better than one from the wrong namespace.
func dnsClients(pods map[object.Key]*object.Pod) map[netip.Addr]model.DNSClient {
	clients := map[netip.Addr]model.DNSClient{}
	var disputed []netip.Addr
	for key, pod := range pods {
		if pod.HostNetwork {
			continue
		}
		client := model.DNSClient{
			Namespace: key.Namespace, Name: key.Name, UID: pod.UID,
			Ndots: pod.Ndots, ClusterSearch: pod.ClusterSearch, Searches: pod.Searches,
		}
		for _, addr := range pod.Addrs {
			other, taken := clients[addr]
			if taken && !sameResolver(client, other) {
				disputed = append(disputed, addr)
			}
			// The choice must not follow the map's order, or each new view would look like a new pod.
			if !taken || client.Name < other.Name {
				clients[addr] = client
			}
		}
	}
	for _, addr := range disputed {
		delete(clients, addr)
	}
	return clients
}

func sameResolver(a, b model.DNSClient) bool {
	return a.Namespace == b.Namespace && a.ClusterSearch == b.ClusterSearch && slices.Equal(a.Searches, b.Searches)
}
