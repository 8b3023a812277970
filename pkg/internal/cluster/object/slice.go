package object

import (
	"cmp"
	"net/netip"
	"slices"
	"time"
	"unique"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Slice is an EndpointSlice of IP addresses.
type Slice struct {
	Name      string
	Service   model.ServiceName
	Family    model.Family
	Ports     []SlicePort
	Endpoints []Endpoint
	// Weight is the text of the weight annotation.
	Weight string
	// Triggered is when the change behind this version happened, or zero.
	Triggered time.Time
}

// SlicePort gives the number that a slice's endpoints listen on for a Service port.
type SlicePort struct {
	Name     string
	Protocol model.Protocol
	Port     uint16
}

// Endpoint is one address of a slice, as one node sees it.
type Endpoint struct {
	Addr netip.Addr
	// ForZones holds the zone hints.
	ForZones []unique.Handle[string]
	// Runs is the node that the endpoint runs on, and ForNodes its node hints.
	Runs, ForNodes              Place
	Ready, Serving, Terminating bool
	Owner                       *model.Owner
}

// Place says whether a field names this node.
type Place uint8

// The values of Place. Unstated means that the field is not set.
const (
	Unstated Place = iota
	Here
	Elsewhere
)

// ReadSlice returns nil for a slice that holds host names, belongs to a headless Service, or names no Service.
func ReadSlice(slice *discoveryv1.EndpointSlice, nodeName string) *Slice {
	service := slice.Labels[discoveryv1.LabelServiceName]
	_, headless := slice.Labels[corev1.IsHeadlessService]
	family, known := ReadAddressType(slice.AddressType)
	if service == "" || headless || !known {
		return nil
	}
	kept := &Slice{
		Name:      slice.Name,
		Service:   model.ServiceName{Namespace: slice.Namespace, Name: service},
		Family:    family,
		Weight:    slice.Annotations[WeightAnnotation],
		Ports:     readSlicePorts(slice.Ports),
		Endpoints: make([]Endpoint, 0, len(slice.Endpoints)),
	}
	for i := range slice.Endpoints {
		if endpoint, ok := readEndpoint(&slice.Endpoints[i], slice.Namespace, nodeName); ok &&
			model.FamilyOf(endpoint.Addr) == family {
			kept.Endpoints = append(kept.Endpoints, endpoint)
		}
	}
	if text := slice.Annotations[corev1.EndpointsLastChangeTriggerTime]; text != "" {
		if triggered, err := time.Parse(time.RFC3339Nano, text); err == nil {
			kept.Triggered = triggered.UTC()
		}
	}
	return kept
}

// ReadAddressType returns the family of a slice. FQDN has none.
func ReadAddressType(addressType discoveryv1.AddressType) (model.Family, bool) {
	if addressType == discoveryv1.AddressTypeIPv4 {
		return model.IPv4, true
	}
	return model.IPv6, addressType == discoveryv1.AddressTypeIPv6
}

// ParseEndpoint reads an address that traffic may be sent to. Loopback and
// link-local addresses would lead to the node's own services and to its cloud's
// metadata, so they are refused even if an API server lets them through.
func ParseEndpoint(text string) (netip.Addr, bool) {
	addr, ok := ParseAddr(text)
	return addr, ok && addr.IsGlobalUnicast()
}

func readSlicePorts(ports []discoveryv1.EndpointPort) []SlicePort {
	kept := make([]SlicePort, 0, len(ports))
	for _, port := range ports {
		protocol, known := ReadProtocol(ptr.Deref(port.Protocol, ""))
		if number := portNumber(ptr.Deref(port.Port, 0)); known && number != 0 && port.Name != nil {
			kept = append(kept, SlicePort{Name: *port.Name, Protocol: protocol, Port: number})
		}
	}
	return kept
}

func readEndpoint(endpoint *discoveryv1.Endpoint, namespace, nodeName string) (Endpoint, bool) {
	if len(endpoint.Addresses) == 0 {
		return Endpoint{}, false
	}
	addr, ok := ParseEndpoint(endpoint.Addresses[0])
	kept := Endpoint{
		Addr:        addr,
		Ready:       ptr.Deref(endpoint.Conditions.Ready, true),
		Serving:     ptr.Deref(endpoint.Conditions.Serving, true),
		Terminating: ptr.Deref(endpoint.Conditions.Terminating, false),
	}
	pod, node := "", ptr.Deref(endpoint.NodeName, "")
	if node != "" {
		kept.Runs = placeOf(node == nodeName)
	}
	if target := endpoint.TargetRef; target != nil && target.Kind == "Pod" {
		pod = cmp.Or(target.Namespace, namespace) + "/" + target.Name
	}
	kept.Owner = model.NewOwner(pod, node)
	if hints := endpoint.Hints; hints != nil {
		for _, zone := range hints.ForZones {
			kept.ForZones = append(kept.ForZones, unique.Make(zone.Name))
		}
		if len(hints.ForNodes) > 0 {
			kept.ForNodes = placeOf(slices.Contains(hints.ForNodes, discoveryv1.ForNode{Name: nodeName}))
		}
	}
	return kept, ok
}

func placeOf(here bool) Place {
	if here {
		return Here
	}
	return Elsewhere
}
