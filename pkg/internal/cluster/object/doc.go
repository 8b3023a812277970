// Package object holds what sluice keeps of each Kubernetes object: the few
// fields that it acts on, parsed and with their defaults applied. A node sees
// every Service and EndpointSlice of the cluster, so these values are most of
// its memory. Like the model's, they never change once they are passed on.
//
// Each Read function returns nil for an object that needs nothing from this node.
package object

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/internal/model"
)

// The annotations. The first is for a Service or a Node, the last for an EndpointSlice, and the rest for a Service.
const (
	LaneAnnotation      = "sluice/lane"
	AlgorithmAnnotation = "sluice/lb-algorithm"
	SlowStartAnnotation = "sluice/slow-start"
	HoldAnnotation      = "sluice/hold"
	ProxyAnnotation     = "sluice/proxy-protocol"
	WeightAnnotation    = "sluice/weight"
)

// Key names an object within its kind.
type Key struct {
	Namespace, Name string
}

func (k Key) String() string {
	if k.Namespace == "" {
		return k.Name
	}
	return k.Namespace + "/" + k.Name
}

// ReadProtocol returns the protocol of a port. Empty means TCP.
func ReadProtocol(protocol corev1.Protocol) (model.Protocol, bool) {
	switch protocol {
	case corev1.ProtocolTCP, "":
		return model.TCP, true
	case corev1.ProtocolUDP:
		return model.UDP, true
	case corev1.ProtocolSCTP:
		return model.SCTP, true
	}
	return 0, false
}

// portNumber returns 0 for a number that no port can have.
func portNumber(number int32) uint16 {
	if number < 0 || number > 65535 {
		return 0
	}
	return uint16(number)
}
