package model

// Lane is how a flow starts.
type Lane uint8

const (
	// Relay steers the flow to a Go socket.
	Relay Lane = iota
	// Direct lets eBPF pick the endpoint, and keeps the flow's data in the kernel.
	Direct
)

func (l Lane) String() string { return [...]string{"relay", "direct"}[l] }

// LaneReason says why a port has its lane. The values appear in metrics.
type LaneReason string

// The reasons, strongest first.
const (
	ReasonProtocol    LaneReason = "protocol"        // SCTP has no relay
	ReasonProxyHeader LaneReason = "proxy-protocol"  // only Go can send the header
	ReasonNode        LaneReason = "node-annotation" // the emergency switch
	ReasonAnnotation  LaneReason = "annotation"      // the Service asks for it
	ReasonDefault     LaneReason = "default"
)

// The reasons that the kernel gives while the new flows of a port on the relay lane go direct.
const (
	ReasonBusy        LaneReason = "busy"
	ReasonRelayBehind LaneReason = "relay-behind"
	ReasonRelayClosed LaneReason = "relay-closed"
)

// These reasons are no longer assigned. They remain because the kernel's maps may hold them from an earlier release.
const (
	ReasonPolicy   LaneReason = "network-policy"
	ReasonNoAccess LaneReason = "no-policy-access"
)
