package object

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Pod is a pod that holds an address on this node.
type Pod struct {
	Addrs       []netip.Addr
	Labels      labels.Set
	HostNetwork bool
	// ClusterSearch is true when the kubelet gives the pod the cluster's search
	// list. Searches are the suffixes that the pod adds.
	ClusterSearch bool
	Searches      []string
}

// ReadPod returns nil for a pod of another node, one that has no address yet,
// and one that has finished, whose address may have gone to another.
func ReadPod(pod *corev1.Pod, nodeName string) *Pod {
	texts := []string{pod.Status.PodIP}
	for _, ip := range pod.Status.PodIPs {
		texts = append(texts, ip.IP)
	}
	addrs := onePerFamily(parseAll(texts, ParseAddr))
	finished := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
	if pod.Spec.NodeName != nodeName || len(addrs) == 0 || finished {
		return nil
	}
	kept := &Pod{
		Addrs:         addrs,
		Labels:        pod.Labels,
		HostNetwork:   pod.Spec.HostNetwork,
		ClusterSearch: pod.Spec.DNSPolicy != corev1.DNSNone && pod.Spec.DNSPolicy != corev1.DNSDefault,
	}
	if config := pod.Spec.DNSConfig; config != nil {
		kept.Searches = config.Searches
	}
	return kept
}

// Policy says which pods of its namespace a NetworkPolicy isolates, and in which
// directions. What it then allows is the policy engine's business.
type Policy struct {
	Selector        labels.Selector
	Ingress, Egress bool
}

// ReadPolicy takes a selector that it cannot read to select every pod.
func ReadPolicy(policy *networkingv1.NetworkPolicy) *Policy {
	spec := &policy.Spec
	selector, err := metav1.LabelSelectorAsSelector(&spec.PodSelector)
	if err != nil {
		selector = labels.Everything()
	}
	if len(spec.PolicyTypes) == 0 {
		return &Policy{Selector: selector, Ingress: true, Egress: len(spec.Egress) > 0}
	}
	return &Policy{
		Selector: selector,
		Ingress:  slices.Contains(spec.PolicyTypes, networkingv1.PolicyTypeIngress),
		Egress:   slices.Contains(spec.PolicyTypes, networkingv1.PolicyTypeEgress),
	}
}
