package model

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"
	"time"
)

// ServiceName identifies a Service.
type ServiceName struct {
	Namespace, Name string
}

func (n ServiceName) String() string { return n.Namespace + "/" + n.Name }

// Service is everything that this node does for one Service. A Service with
// only its name set is one that is gone or needs nothing.
type Service struct {
	Name  ServiceName
	Ports []Port
	// Foreign holds the cluster IPs of a Service that is left to another proxy.
	// Traffic for them passes untouched, although they lie in a Service range.
	Foreign []netip.Addr
	// HealthCheckPort is the healthCheckNodePort, or 0.
	HealthCheckPort uint16
	// UID is set only if the Service holds connections until it has an endpoint. The NeedPods Event requires it.
	UID string
	// Headless and ExternalName describe the Services that only DNS serves. They have no ports.
	Headless     bool
	ExternalName string
}

// PortKey is the unit of proxying: one port of one Service in one family.
type PortKey struct {
	Service  ServiceName
	Name     string
	Protocol Protocol
	Family   Family
}

// PortID stands for a PortKey in the kernel's maps.
type PortID uint64

// ID derives the key's PortID. Flows and affinity pins carry it across restarts
// and upgrades, so the derivation must never change. The hash is cryptographic
// because users choose the names.
func (k PortKey) ID() PortID {
	text := make([]byte, 0, 192)
	for _, part := range [...]string{k.Service.Namespace, k.Service.Name, k.Name} {
		text = append(append(text, part...), 0)
	}
	sum := sha256.Sum256(append(text, byte(k.Protocol), byte(k.Family)))
	return PortID(binary.BigEndian.Uint64(sum[:]))
}

// String returns "namespace/name", with ":port" when the port has a name.
func (k PortKey) String() string {
	if k.Name == "" {
		return k.Service.String()
	}
	return k.Service.String() + ":" + k.Name
}

// Port says where the traffic for one PortKey arrives and where it may go.
type Port struct {
	Key       PortKey
	Frontends []Frontend
	// Endpoints lists every endpoint, usable or not, sorted by address and
	// without duplicates.
	Endpoints []Endpoint
	// InternalLocal and ExternalLocal are true where the traffic policy is Local.
	InternalLocal, ExternalLocal bool
	// SourceRanges guards the load-balancer frontends. Empty admits everyone.
	SourceRanges []netip.Prefix
	// Affinity is the ClientIP timeout, or 0 for no affinity.
	Affinity time.Duration
	// Lane is where new flows start, and LaneReason says why.
	Lane       Lane
	LaneReason LaneReason
	// Adaptive lets the new flows of a relayed port go direct while it is busy.
	Adaptive bool
	// DNS is true when the relay should understand the port's traffic as DNS.
	DNS       bool
	Balancing Balancing
}

// Endpoint returns the port's endpoint at addr.
func (p *Port) Endpoint(addr netip.AddrPort) (Endpoint, bool) {
	i, found := slices.BinarySearchFunc(p.Endpoints, addr, func(e Endpoint, target netip.AddrPort) int {
		return e.Addr.Compare(target)
	})
	if !found {
		return Endpoint{}, false
	}
	return p.Endpoints[i], true
}

// Members returns the addresses of the endpoints in set, sorted.
func (p *Port) Members(set Set) []netip.AddrPort {
	var members []netip.AddrPort
	for _, endpoint := range p.Endpoints {
		if endpoint.In(set) {
			members = append(members, endpoint.Addr)
		}
	}
	return members
}

// FrontendKind says which field of the Service a frontend comes from.
type FrontendKind uint8

// When two Services claim one frontend, the lower kind wins.
const (
	ClusterIP FrontendKind = iota
	NodePort
	LoadBalancer
	ExternalIP
)

func (k FrontendKind) String() string {
	return [...]string{"ClusterIP", "NodePort", "LoadBalancer", "ExternalIP"}[k]
}

// Frontend is an address and port that a Service answers on. A NodePort has the
// unspecified address of its family.
type Frontend struct {
	Kind FrontendKind
	Addr netip.AddrPort
}

// Set names the endpoints that a traffic policy picks from.
type Set uint8

// The sets of a port.
const (
	ClusterSet Set = iota
	LocalSet
	// SpareSet holds the ready endpoints that topology hints keep out of ClusterSet. No policy names
	// it: a flow of ClusterSet spills into it when all of that set's endpoints are failing.
	SpareSet
)

// Sets returns every Set, in order.
func Sets() [3]Set { return [...]Set{ClusterSet, LocalSet, SpareSet} }

func (s Set) String() string { return [...]string{"Cluster", "Local", "Spare"}[s] }

// Endpoint is an address and port that serves a Service.
type Endpoint struct {
	Addr netip.AddrPort
	// The conditions of the EndpointSlice, with their defaults applied.
	Ready, Serving, Terminating bool
	// OnNode is true when the endpoint runs on this node.
	OnNode bool
	// Elsewhere is true when it is known to run on another node. An endpoint
	// whose slice names no node is neither OnNode nor Elsewhere.
	Elsewhere bool
	// These say whether new flows of each set may pick it.
	InCluster, InLocal, InSpare bool
	// Weight is its share of new flows, against the others'. With 0 it is in no set.
	Weight uint16
	// Owner is shown by the command-line tools, and has no effect on traffic.
	Owner *Owner
}

// In reports whether new flows that pick from set may go to the endpoint.
func (e Endpoint) In(set Set) bool { return [...]bool{e.InCluster, e.InLocal, e.InSpare}[set] }

// TakesFlows reports whether the endpoint is in any set.
func (e Endpoint) TakesFlows() bool { return e.InCluster || e.InLocal || e.InSpare }

// KeepsFlows reports whether existing UDP flows may stay with the endpoint.
func (e Endpoint) KeepsFlows() bool { return e.Ready || e.Serving }
