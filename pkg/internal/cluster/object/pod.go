package object

import (
	"net/netip"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// Pod is a pod that holds an address on this node.
type Pod struct {
	UID         string
	Addrs       []netip.Addr
	HostNetwork bool
	// ClusterSearch is true when the kubelet gives the pod the cluster's search
	// list. Searches are the suffixes that the pod adds.
	ClusterSearch bool
	Searches      []string
	Ndots         int
}

// The kubelet sets ndots along with the cluster's search list. Other pods have the resolvers' default.
const clusterNdots, defaultNdots = 5, 1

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
		UID:           string(pod.UID),
		Addrs:         addrs,
		HostNetwork:   pod.Spec.HostNetwork,
		ClusterSearch: pod.Spec.DNSPolicy != corev1.DNSNone && pod.Spec.DNSPolicy != corev1.DNSDefault,
	}
	kept.Ndots = defaultNdots
	if kept.ClusterSearch {
		kept.Ndots = clusterNdots
	}
	if config := pod.Spec.DNSConfig; config != nil {
		kept.Searches = config.Searches
		for _, option := range config.Options {
			if ndots, err := strconv.Atoi(ptr.Deref(option.Value, "")); option.Name == "ndots" && err == nil {
				kept.Ndots = ndots
			}
		}
	}
	return kept
}
