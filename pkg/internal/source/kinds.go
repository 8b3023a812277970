package source

import (
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/sluice-proxy/sluice/pkg/internal/object"
)

// apiObject is a pointer to the API's own type for a kind.
type apiObject[A any] interface {
	*A
	runtime.Object
	metav1.Object
}

// kind ties the API's type A to the type T that sluice keeps of it.
type kind[A any, P apiObject[A], T any] struct {
	resource   Resource
	namespaced bool
	read       func(full P, nodeName string) *T
	delta      func(*Changes) *Delta[T]
}

var (
	serviceKind = kind[corev1.Service, *corev1.Service, object.Service]{
		resource: Services, namespaced: true,
		read:  func(service *corev1.Service, _ string) *object.Service { return object.ReadService(service) },
		delta: func(c *Changes) *Delta[object.Service] { return &c.Services },
	}
	sliceKind = kind[discoveryv1.EndpointSlice, *discoveryv1.EndpointSlice, object.Slice]{
		resource: Slices, namespaced: true,
		read:  object.ReadSlice,
		delta: func(c *Changes) *Delta[object.Slice] { return &c.Slices },
	}
	nodeKind = kind[corev1.Node, *corev1.Node, object.Node]{
		resource: Nodes,
		read:     object.ReadNode,
		delta:    func(c *Changes) *Delta[object.Node] { return &c.Nodes },
	}
	podKind = kind[corev1.Pod, *corev1.Pod, object.Pod]{
		resource: Pods, namespaced: true,
		read:  object.ReadPod,
		delta: func(c *Changes) *Delta[object.Pod] { return &c.Pods },
	}
	policyKind = kind[networkingv1.NetworkPolicy, *networkingv1.NetworkPolicy, object.Policy]{
		resource: Policies, namespaced: true,
		read:  func(policy *networkingv1.NetworkPolicy, _ string) *object.Policy { return object.ReadPolicy(policy) },
		delta: func(c *Changes) *Delta[object.Policy] { return &c.Policies },
	}
	cidrKind = kind[networkingv1.ServiceCIDR, *networkingv1.ServiceCIDR, object.ServiceCIDR]{
		resource: ServiceCIDRs,
		read: func(cidr *networkingv1.ServiceCIDR, _ string) *object.ServiceCIDR {
			return object.ReadServiceCIDR(cidr)
		},
		delta: func(c *Changes) *Delta[object.ServiceCIDR] { return &c.ServiceCIDRs },
	}
)

func keyOf(meta metav1.Object) object.Key {
	return object.Key{Namespace: meta.GetNamespace(), Name: meta.GetName()}
}
