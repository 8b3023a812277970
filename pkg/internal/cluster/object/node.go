package object

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
)

// autoscalerTaint marks a node that the cluster autoscaler is about to remove.
const autoscalerTaint = "ToBeDeletedByClusterAutoscaler"

// Node is this node's own object.
type Node struct {
	// Addrs holds the internal addresses and then the external ones.
	Addrs    []netip.Addr
	PodCIDRs []netip.Prefix
	Zone     string
	// Lane is the text of the lane annotation.
	Lane string
	// Leaving is true once load balancers should drain the node.
	Leaving bool
}

// ReadNode returns nil for another node.
func ReadNode(node *corev1.Node, nodeName string) *Node {
	if node.Name != nodeName {
		return nil
	}
	podCIDRs := node.Spec.PodCIDRs
	if len(podCIDRs) == 0 {
		podCIDRs = []string{node.Spec.PodCIDR}
	}
	tainted := slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == autoscalerTaint })
	return &Node{
		Addrs:    slices.Concat(nodeAddrs(node, corev1.NodeInternalIP), nodeAddrs(node, corev1.NodeExternalIP)),
		PodCIDRs: parseAll(podCIDRs, ParsePrefix),
		Zone:     node.Labels[corev1.LabelTopologyZone],
		Lane:     node.Annotations[LaneAnnotation],
		Leaving:  tainted || node.DeletionTimestamp != nil,
	}
}

func nodeAddrs(node *corev1.Node, addressType corev1.NodeAddressType) []netip.Addr {
	var addrs []netip.Addr
	for _, address := range node.Status.Addresses {
		if addr, ok := ParseAddr(address.Address); ok && address.Type == addressType {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// ServiceCIDR is a range that cluster IPs come from.
type ServiceCIDR struct {
	Ranges []netip.Prefix
}

// ReadServiceCIDR skips the ranges that do not parse.
func ReadServiceCIDR(cidr *networkingv1.ServiceCIDR) *ServiceCIDR {
	return &ServiceCIDR{Ranges: parseAll(cidr.Spec.CIDRs, ParsePrefix)}
}
