package model

// Lane is how a flow starts.
type Lane uint8

const (
	// Relay steers the flow to a Go socket.
	Relay Lane = iota
	// Direct lets eBPF pick the endpoint and translate every packet.
	Direct
)

func (l Lane) String() string { return [...]string{"relay", "direct"}[l] }

// LaneReason says why a port has its lane. The values appear in metrics.
type LaneReason string

// The reasons, strongest first.
const (
	ReasonProtocol   LaneReason = "protocol"        // SCTP has no relay
	ReasonNode       LaneReason = "node-annotation" // the emergency switch
	ReasonAnnotation LaneReason = "annotation"      // the Service asks for it
	ReasonDefault    LaneReason = "default"
)

// No port is given these reasons. Earlier releases stored them in the kernel's maps, which a later one may read.
const (
	ReasonPolicy   LaneReason = "network-policy"
	ReasonNoAccess LaneReason = "no-policy-access"
)
