// Package translate decides what a node must serve. Its functions are pure: they
// take Kubernetes objects and settings, and return values of the model.
package translate

import (
	"net/netip"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Settings are the parts of the configuration that shape the model.
type Settings struct {
	NodeName string
	// BindAddress stands in for the node's primary address of its family, unless
	// it is invalid or unspecified.
	BindAddress netip.Addr

	NodePortAddresses  NodePortAddresses
	LocalhostNodePorts bool
	MasqueradeAll      bool
	// NoExternalIPs leaves spec.externalIPs unserved, since any user who may write
	// a Service can claim an address with it.
	NoExternalIPs bool
	// DropUnallocated is true in kube-proxy's nftables mode. See model.Node.
	DropUnallocated bool

	// DetectLocal says which of the three fields after it recognises pod traffic.
	DetectLocal     DetectLocal
	ClusterCIDRs    []netip.Prefix
	Bridge          string
	InterfacePrefix string

	DefaultLane LaneChoice
	// Algorithm is for the Services that name none.
	Algorithm model.Algorithm

	// DNS is false when the relay treats DNS like any other traffic.
	DNS bool
	// DNSServices adds to the ports named dns and dns-tcp in kube-system.
	DNSServices []DNSPattern
}

// DetectLocal is a way to recognise pod traffic. Empty means ByClusterCIDR.
type DetectLocal string

// The values of kube-proxy's detectLocalMode.
const (
	ByClusterCIDR     DetectLocal = "ClusterCIDR"
	ByNodeCIDR        DetectLocal = "NodeCIDR"
	ByBridge          DetectLocal = "BridgeInterface"
	ByInterfacePrefix DetectLocal = "InterfaceNamePrefix"
)

// LaneChoice is the lane that a flag or an annotation asks for. Empty means AutoLane.
type LaneChoice string

// The values of --default-lane. The lane annotation takes only relay and direct. AutoLane is the relay, except while a
// port is busy.
const (
	AutoLane   LaneChoice = "auto"
	RelayLane  LaneChoice = "relay"
	DirectLane LaneChoice = "direct"
)
