package lab

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// LaneAnnotation chooses the lane of a Service or a Node.
const LaneAnnotation = "sluice/lane"

// ServicePort is the port of a new Service.
const ServicePort = 80

// Backend is what a Service can list: a *Server or an Endpoint.
type Backend interface{ endpoint() Endpoint }

// Endpoint is one entry of a Service's slices. It is ready unless it says otherwise.
type Endpoint struct {
	// An invalid address leaves the endpoint out of that family.
	Addresses
	// Port serves every port of the Service.
	Port int
	// NodeName is empty for an endpoint outside the cluster.
	NodeName string
	// Conditions are all unset by default; see Unready and Terminating.
	Conditions discoveryv1.EndpointConditions
	Hints      *discoveryv1.EndpointHints
	// TargetRef names the pod, if the endpoint is one.
	TargetRef *corev1.ObjectReference
}

// Endpoint returns a port of the host as an endpoint, whatever listens there.
func (h *Host) Endpoint(port int) Endpoint {
	return Endpoint{Addresses: h.Addresses, Port: port, NodeName: h.nodeName, TargetRef: h.pod}
}

// Endpoint returns the server as an endpoint.
func (s *Server) Endpoint() Endpoint { return s.Host.Endpoint(s.Port) }

func (s *Server) endpoint() Endpoint  { return s.Endpoint() }
func (e Endpoint) endpoint() Endpoint { return e }

// Unready returns the endpoint as neither ready nor serving.
func (e Endpoint) Unready() Endpoint {
	e.Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(false)}
	return e
}

// Terminating returns the endpoint as being deleted, but still serving.
func (e Endpoint) Terminating() Endpoint {
	e.Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}
	return e
}

// Service is a Service with its endpoints. Change either, and Apply it again.
type Service struct {
	*corev1.Service
	Endpoints []Endpoint

	number int // unique in the lab; the Service's addresses follow from it
}

// Service builds a dual-stack ClusterIP Service in namespace default, with
// ports "tcp" and "udp" on ServicePort. Nothing is applied yet.
func (l *Lab) Service(name string, backends ...Backend) *Service {
	s := &Service{number: int(l.services.Add(1))}
	// The first addresses are left to the API server and to tests.
	clusterIPs := ServiceNetwork.Nth(256 + s.number).Strings()
	s.Service = &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Namespace: metav1.NamespaceDefault,
			Labels: map[string]string{}, Annotations: map[string]string{},
		},
		Spec: corev1.ServiceSpec{
			Type:           corev1.ServiceTypeClusterIP,
			ClusterIP:      clusterIPs[0],
			ClusterIPs:     clusterIPs,
			IPFamilies:     slices.Clone(Families),
			IPFamilyPolicy: new(corev1.IPFamilyPolicyRequireDualStack),
		},
	}
	for _, protocol := range Protocols {
		s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{
			Name: strings.ToLower(string(protocol)), Protocol: protocol, Port: ServicePort,
			TargetPort: intstr.FromInt32(ServicePort),
		})
	}
	return s.SetEndpoints(backends...)
}

// SetEndpoints replaces the endpoints.
func (s *Service) SetEndpoints(backends ...Backend) *Service {
	s.Endpoints = nil
	for _, backend := range backends {
		s.Endpoints = append(s.Endpoints, backend.endpoint())
	}
	return s
}

// WithNodePort makes it a NodePort Service. Ports that share a number share a
// node port. Each Service has two to itself, so at most 1,383 may have any.
func (s *Service) WithNodePort() *Service {
	s.Spec.Type = corev1.ServiceTypeNodePort
	for i, port := range s.Spec.Ports {
		s.Spec.Ports[i].NodePort = int32(30000 + 2*s.number)
		if port.Port != s.Spec.Ports[0].Port {
			s.Spec.Ports[i].NodePort++
		}
	}
	return s
}

// WithLoadBalancer makes it a LoadBalancer Service with node ports and addresses.
func (s *Service) WithLoadBalancer() *Service {
	s.WithNodePort().Spec.Type = corev1.ServiceTypeLoadBalancer
	s.Status.LoadBalancer.Ingress = nil
	for _, address := range s.loadBalancerIPs().Strings() {
		s.Status.LoadBalancer.Ingress = append(s.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: address})
	}
	return s
}

// WithExternalIPs gives it an external IP of each family.
func (s *Service) WithExternalIPs() *Service {
	s.Spec.ExternalIPs = s.externalIPs().Strings()
	return s
}

// WithExternalLocal sets externalTrafficPolicy to Local.
func (s *Service) WithExternalLocal() *Service {
	s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	return s
}

// WithInternalLocal sets internalTrafficPolicy to Local.
func (s *Service) WithInternalLocal() *Service {
	s.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	return s
}

// WithAffinity sets ClientIP affinity.
func (s *Service) WithAffinity(seconds int32) *Service {
	s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
	s.Spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: &seconds}}
	return s
}

// WithLane sets the lane annotation.
func (s *Service) WithLane(lane string) *Service {
	s.Annotations[LaneAnnotation] = lane
	return s
}

// KeepFamily makes a dual-stack Service single-stack.
func KeepFamily(spec *corev1.ServiceSpec, family Family) {
	i := slices.Index(spec.IPFamilies, family)
	spec.ClusterIP, spec.ClusterIPs, spec.IPFamilies, spec.IPFamilyPolicy = spec.ClusterIPs[i], spec.ClusterIPs[i:i+1],
		spec.IPFamilies[i:i+1], nil
}

// ClusterIP returns the first port on the cluster IP. It is invalid for a family
// that the Service lacks.
func (s *Service) ClusterIP(family Family) netip.AddrPort {
	for _, text := range s.Spec.ClusterIPs {
		if addr, err := netip.ParseAddr(text); err == nil && FamilyOf(addr) == family {
			return netip.AddrPortFrom(addr, uint16(s.Spec.Ports[0].Port))
		}
	}
	return netip.AddrPort{}
}

// NodePort returns the first node port on an address, such as a node's or Loopback's.
func (s *Service) NodePort(on netip.Addr) netip.AddrPort {
	return netip.AddrPortFrom(on, uint16(s.Spec.Ports[0].NodePort))
}

// ExternalIP returns the first port on the address that WithExternalIPs gives.
func (s *Service) ExternalIP(family Family) netip.AddrPort {
	return s.externalIPs().At(family, int(s.Spec.Ports[0].Port))
}

// LoadBalancerIP returns the first port on the address that WithLoadBalancer gives.
func (s *Service) LoadBalancerIP(family Family) netip.AddrPort {
	return s.loadBalancerIPs().At(family, int(s.Spec.Ports[0].Port))
}

func (s *Service) externalIPs() Addresses     { return ExternalNetwork.Nth(s.number) }
func (s *Service) loadBalancerIPs() Addresses { return ExternalNetwork.Nth(1<<16 + s.number) }

// Slices returns the endpoints as one slice for each family and endpoint port.
func (s *Service) Slices() []*discoveryv1.EndpointSlice {
	var all []*discoveryv1.EndpointSlice
	for _, family := range s.Spec.IPFamilies {
		byPort := map[int]*discoveryv1.EndpointSlice{}
		for _, e := range s.Endpoints {
			if !e.IP(family).IsValid() {
				continue
			}
			if byPort[e.Port] == nil {
				byPort[e.Port] = s.emptySlice(family, e.Port)
				all = append(all, byPort[e.Port])
			}
			entry := discoveryv1.Endpoint{
				Addresses: []string{e.IP(family).String()}, Conditions: e.Conditions, Hints: e.Hints,
				TargetRef: e.TargetRef,
			}
			if e.NodeName != "" {
				entry.NodeName = &e.NodeName
			}
			byPort[e.Port].Endpoints = append(byPort[e.Port].Endpoints, entry)
		}
	}
	return all
}

func (s *Service) emptySlice(family Family, port int) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Name:      fmt.Sprintf("%s-%s-%d", s.Name, strings.ToLower(string(family)), port),
			Namespace: s.Namespace,
			Labels:    map[string]string{discoveryv1.LabelServiceName: s.Name},
		},
		AddressType: discoveryv1.AddressType(family),
	}
	for _, p := range s.Spec.Ports {
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{
			Name: &p.Name, Protocol: &p.Protocol, Port: new(int32(port)),
		})
	}
	return slice
}

// Policy builds a NetworkPolicy that selects the pod and allows nothing in one
// direction. Nothing in the lab enforces it: tests write the rules that a policy
// engine would.
func (p *Pod) Policy(direction networkingv1.PolicyType) *networkingv1.NetworkPolicy {
	return &networkingv1.NetworkPolicy{
		ObjectMeta: metav1.ObjectMeta{
			Name: p.Name() + "-" + strings.ToLower(string(direction)), Namespace: p.Object.Namespace,
		},
		Spec: networkingv1.NetworkPolicySpec{
			PodSelector: metav1.LabelSelector{MatchLabels: map[string]string{"app": p.Object.Labels["app"]}},
			PolicyTypes: []networkingv1.PolicyType{direction},
		},
	}
}
