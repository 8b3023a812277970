package engine

import (
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

// OnlyTo builds a policy that lets the pod open flows to those peers alone. Here and in OnlyFrom, a pod stands for
// every pod with its label "app".
func OnlyTo(pod *lab.Pod, peers ...*lab.Pod) *networkingv1.NetworkPolicy {
	policy := pod.Policy(networkingv1.PolicyTypeEgress)
	policy.Spec.Egress = []networkingv1.NetworkPolicyEgressRule{{To: selecting(peers)}}
	return policy
}

// OnlyFrom builds a policy that lets those peers alone open flows to the pod.
func OnlyFrom(pod *lab.Pod, peers ...*lab.Pod) *networkingv1.NetworkPolicy {
	policy := pod.Policy(networkingv1.PolicyTypeIngress)
	policy.Spec.Ingress = []networkingv1.NetworkPolicyIngressRule{{From: selecting(peers)}}
	return policy
}

func selecting(pods []*lab.Pod) (peers []networkingv1.NetworkPolicyPeer) {
	for _, pod := range pods {
		selector := &metav1.LabelSelector{MatchLabels: map[string]string{"app": pod.Object.Labels["app"]}}
		peers = append(peers, networkingv1.NetworkPolicyPeer{PodSelector: selector})
	}
	return peers
}
