package source

import (
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// APIObject is a pointer to the API's own type for a kind.
type APIObject[A any] interface {
	*A
	runtime.Object
	metav1.Object
}

// Kind ties the API's type A to the type T that sluice keeps of it.
type Kind[A any, P APIObject[A], T any] struct {
	Resource   Resource
	Namespaced bool
	Read       func(full P, nodeName string) *T
	Delta      func(*Changes) *Delta[T]
}

// The kinds that sluice reads.
var (
	ServiceKind = Kind[corev1.Service, *corev1.Service, object.Service]{
		Resource: Services, Namespaced: true,
		Read:  func(service *corev1.Service, _ string) *object.Service { return object.ReadService(service) },
		Delta: func(c *Changes) *Delta[object.Service] { return &c.Services },
	}
	SliceKind = Kind[discoveryv1.EndpointSlice, *discoveryv1.EndpointSlice, object.Slice]{
		Resource: Slices, Namespaced: true,
		Read:  object.ReadSlice,
		Delta: func(c *Changes) *Delta[object.Slice] { return &c.Slices },
	}
	NodeKind = Kind[corev1.Node, *corev1.Node, object.Node]{
		Resource: Nodes,
		Read:     object.ReadNode,
		Delta:    func(c *Changes) *Delta[object.Node] { return &c.Nodes },
	}
	PodKind = Kind[corev1.Pod, *corev1.Pod, object.Pod]{
		Resource: Pods, Namespaced: true,
		Read:  object.ReadPod,
		Delta: func(c *Changes) *Delta[object.Pod] { return &c.Pods },
	}
	ServiceCIDRKind = Kind[networkingv1.ServiceCIDR, *networkingv1.ServiceCIDR, object.ServiceCIDR]{
		Resource: ServiceCIDRs,
		Read: func(cidr *networkingv1.ServiceCIDR, _ string) *object.ServiceCIDR {
			return object.ReadServiceCIDR(cidr)
		},
		Delta: func(c *Changes) *Delta[object.ServiceCIDR] { return &c.ServiceCIDRs },
	}
)

// KeyOf returns the namespace and name of an object.
func KeyOf(meta metav1.Object) object.Key {
	return object.Key{Namespace: meta.GetNamespace(), Name: meta.GetName()}
}
