package model

import "net/netip"

// Node holds the decisions that apply to every Service on this node.
type Node struct {
	// IPs are the node's primary addresses, at most one of each family.
	IPs []netip.Addr
	// Pods says how to tell a pod's traffic from any other.
	Pods PodDetector
	// MasqueradeAll masquerades all traffic to cluster IPs.
	MasqueradeAll bool
	// NodePortRanges holds the local addresses that serve NodePorts. It is
	// explicit: an unrestricted family has its /0, and loopback addresses serve
	// only when LocalhostNodePorts is set as well.
	NodePortRanges     []netip.Prefix
	LocalhostNodePorts bool
	// ServiceRanges are the cluster's ServiceCIDRs.
	ServiceRanges []netip.Prefix
	// DropUnallocated drops new flows to an address in ServiceRanges that no
	// Service has. kube-proxy does so only in nftables mode.
	DropUnallocated bool
	// DNSClients holds the search lists of this node's pods, by pod address.
	DNSClients map[netip.Addr]DNSClient
	// ServicesStale is true while changes to Services may not be reaching this node.
	ServicesStale bool
}

// ServesNodePorts reports whether the local address addr answers on NodePorts.
func (n *Node) ServesNodePorts(addr netip.Addr) bool {
	if addr.IsLoopback() && !n.LocalhostNodePorts {
		return false
	}
	for _, prefix := range n.NodePortRanges {
		if prefix.Contains(addr) {
			return true
		}
	}
	return false
}

// PodDetector recognises pod traffic. At most one field is set. With none, or
// with no range of a family, no traffic of that family is known to be a pod's.
type PodDetector struct {
	Ranges          []netip.Prefix
	Bridge          string
	InterfacePrefix string
}

// DNSClient is what a pod's spec says about its resolver.
type DNSClient struct {
	Namespace, Name string
	// UID tells the pod from an earlier one of the same name. A manifest may leave it empty.
	UID string
	// Ndots is how many dots a name needs for the pod to try it before its suffixes.
	Ndots int
	// ClusterSearch is true when the pod's own search list begins with the
	// cluster's suffixes and the node's, as under dnsPolicy ClusterFirst.
	ClusterSearch bool
	// Searches are the suffixes from the pod's dnsConfig.
	Searches []string
}
