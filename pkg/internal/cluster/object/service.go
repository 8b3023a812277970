package object

import (
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/sluice-proxy/sluice/internal/model"
)

// ProxyNameLabel leaves a Service to another proxy, whatever its value.
const ProxyNameLabel = "service.kubernetes.io/service-proxy-name"

// Service is what sluice keeps of a Service.
type Service struct {
	// ClusterIPs has at most one address of each family.
	ClusterIPs, ExternalIPs, BalancerIPs []netip.Addr
	SourceRanges                         []netip.Prefix
	Ports                                []ServicePort
	// Lane is the text of the lane annotation.
	Lane string
	// Balancing is nil for a Service with none of those annotations.
	Balancing *Balancing
	// Affinity is the ClientIP timeout, or 0.
	Affinity                     time.Duration
	HealthCheckPort              uint16
	InternalLocal, ExternalLocal bool
	// Foreign is true for a Service that a label tells proxies to leave alone. Only ClusterIPs is set then.
	Foreign bool
	// If Headless or ExternalName is set, no other field is. Only the DNS cache needs to know of such a Service.
	Headless     bool
	ExternalName string
}

// Balancing holds the texts of a Service's balancing annotations.
type Balancing struct {
	Algorithm, SlowStart, Hold, Proxy string
	// UID is the Service's, for the Events that a hold raises.
	UID string
}

func readBalancing(service *corev1.Service) *Balancing {
	notes := service.Annotations
	texts := Balancing{
		Algorithm: notes[AlgorithmAnnotation], SlowStart: notes[SlowStartAnnotation],
		Hold: notes[HoldAnnotation], Proxy: notes[ProxyAnnotation],
	}
	if texts == (Balancing{}) {
		return nil
	}
	texts.UID = string(service.UID)
	return new(texts)
}

// ServicePort is one of a Service's ports. NodePort is 0 where it has none.
type ServicePort struct {
	Name           string
	Protocol       model.Protocol
	Port, NodePort uint16
}

// ReadService extracts what sluice needs of a Service. One that has no cluster IP counts as headless.
func ReadService(service *corev1.Service) *Service {
	spec := &service.Spec
	clusterIPs := readClusterIPs(spec)
	if spec.Type == corev1.ServiceTypeExternalName {
		return &Service{ExternalName: spec.ExternalName}
	}
	if len(clusterIPs) == 0 {
		return &Service{Headless: true}
	}
	_, ofOtherProxy := service.Labels[ProxyNameLabel]
	_, calledHeadless := service.Labels[corev1.IsHeadlessService]
	if ofOtherProxy || calledHeadless {
		return &Service{ClusterIPs: clusterIPs, Foreign: true}
	}
	kept := &Service{
		ClusterIPs:    clusterIPs,
		ExternalIPs:   parseAll(spec.ExternalIPs, ParseFrontend),
		BalancerIPs:   readBalancerIPs(service.Status.LoadBalancer.Ingress),
		SourceRanges:  parseAll(spec.LoadBalancerSourceRanges, ParsePrefix),
		Ports:         readServicePorts(spec.Ports),
		Lane:          service.Annotations[LaneAnnotation],
		Balancing:     readBalancing(service),
		Affinity:      readAffinity(spec),
		InternalLocal: ptr.Deref(spec.InternalTrafficPolicy, "") == corev1.ServiceInternalTrafficPolicyLocal,
		ExternalLocal: spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal,
	}
	if kept.ExternalLocal && spec.Type == corev1.ServiceTypeLoadBalancer {
		kept.HealthCheckPort = portNumber(spec.HealthCheckNodePort)
	}
	return kept
}

// ParseFrontend reads an address that a Service may answer on. A Service must
// not take over loopback, and the unspecified address stands for NodePorts.
func ParseFrontend(text string) (netip.Addr, bool) {
	addr, ok := ParseAddr(text)
	return addr, ok && (addr.IsGlobalUnicast() || addr.IsLinkLocalUnicast())
}

func readClusterIPs(spec *corev1.ServiceSpec) []netip.Addr {
	texts := spec.ClusterIPs
	if len(texts) == 0 {
		texts = []string{spec.ClusterIP}
	}
	return onePerFamily(parseAll(texts, ParseFrontend))
}

// onePerFamily keeps the first address, and the first one of the other family.
func onePerFamily(addrs []netip.Addr) []netip.Addr {
	for _, addr := range addrs {
		if addr.Is4() != addrs[0].Is4() {
			return []netip.Addr{addrs[0], addr}
		}
	}
	return addrs[:min(len(addrs), 1)]
}

// readBalancerIPs leaves out addresses with ipMode Proxy, whose traffic must really go through the load balancer.
func readBalancerIPs(ingresses []corev1.LoadBalancerIngress) []netip.Addr {
	var addrs []netip.Addr
	for _, ingress := range ingresses {
		addr, ok := ParseFrontend(ingress.IP)
		if ok && ptr.Deref(ingress.IPMode, corev1.LoadBalancerIPModeVIP) == corev1.LoadBalancerIPModeVIP {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

func readServicePorts(ports []corev1.ServicePort) []ServicePort {
	kept := make([]ServicePort, 0, len(ports))
	for _, port := range ports {
		protocol, known := ReadProtocol(port.Protocol)
		repeated := slices.ContainsFunc(kept, func(p ServicePort) bool {
			return p.Name == port.Name && p.Protocol == protocol
		})
		if number := portNumber(port.Port); known && number != 0 && !repeated {
			kept = append(kept, ServicePort{
				Name: port.Name, Protocol: protocol, Port: number, NodePort: portNumber(port.NodePort),
			})
		}
	}
	return kept
}

func readAffinity(spec *corev1.ServiceSpec) time.Duration {
	if spec.SessionAffinity != corev1.ServiceAffinityClientIP {
		return 0
	}
	seconds := corev1.DefaultClientIPServiceAffinitySeconds
	if config := spec.SessionAffinityConfig; config != nil && config.ClientIP != nil &&
		ptr.Deref(config.ClientIP.TimeoutSeconds, 0) > 0 {
		seconds = *config.ClientIP.TimeoutSeconds
	}
	return time.Duration(seconds) * time.Second
}
