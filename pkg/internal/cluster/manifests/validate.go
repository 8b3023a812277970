package manifests

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// The checks here stand in for the API server's, which a manifest has not passed.

// complaint is a fault in one field of an object.
type complaint struct {
	field, text string
	harmless    bool
}

func isUsable(complaints []complaint) bool {
	return !slices.ContainsFunc(complaints, func(c complaint) bool { return !c.harmless })
}

type checker []complaint

func (c *checker) require(ok bool, field, value, want string) {
	if !ok {
		*c = append(*c, complaint{field: field, text: fmt.Sprintf("%s is %q, and must be %s", field, value, want)})
	}
}

func (c *checker) port(field string, number int32) {
	c.require(number >= 1 && number <= 65535, field, fmt.Sprint(number), "a port from 1 to 65535")
}

func (c *checker) protocol(field string, protocol corev1.Protocol) {
	_, known := object.ReadProtocol(protocol)
	c.require(known, field, string(protocol), "TCP, UDP or SCTP")
}

func (c *checker) frontends(field string, texts ...string) {
	for _, text := range texts {
		_, ok := object.ParseFrontend(text)
		c.require(ok, field, text, "a unicast IP address other than loopback")
	}
}

func oneOf[Word ~string](c *checker, field string, value Word, words ...Word) {
	c.require(value == "" || slices.Contains(words, value), field, string(value), fmt.Sprintf("one of %s", words))
}

func checkName(meta metav1.Object) []complaint {
	var c checker
	c.require(len(validation.IsDNS1123Subdomain(meta.GetName())) == 0, "metadata.name", meta.GetName(),
		"a lower-case DNS name")
	if namespace := meta.GetNamespace(); namespace != "" {
		c.require(len(validation.IsDNS1123Label(namespace)) == 0, "metadata.namespace", namespace, "a lower-case DNS label")
	}
	return c
}

func checkService(service *corev1.Service) []complaint {
	spec := &service.Spec
	var c checker
	oneOf(&c, "spec.type", spec.Type, corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort,
		corev1.ServiceTypeLoadBalancer, corev1.ServiceTypeExternalName)
	if spec.Type == corev1.ServiceTypeExternalName || spec.ClusterIP == corev1.ClusterIPNone ||
		slices.Contains(spec.ClusterIPs, corev1.ClusterIPNone) {
		return c
	}
	if spec.ClusterIP == "" && len(spec.ClusterIPs) == 0 {
		return append(c, complaint{
			"spec", "it is not served until you add spec.clusterIP, which a cluster would allocate", true,
		})
	}
	if spec.ClusterIP != "" {
		c.frontends("spec.clusterIP", spec.ClusterIP)
	}
	c.frontends("spec.clusterIPs", spec.ClusterIPs...)
	c.frontends("spec.externalIPs", spec.ExternalIPs...)
	for _, text := range spec.LoadBalancerSourceRanges {
		_, ok := object.ParsePrefix(text)
		c.require(ok, "spec.loadBalancerSourceRanges", text, "a CIDR such as 192.0.2.0/24")
	}
	oneOf(&c, "spec.sessionAffinity", spec.SessionAffinity, corev1.ServiceAffinityNone, corev1.ServiceAffinityClientIP)
	oneOf(&c, "spec.externalTrafficPolicy", spec.ExternalTrafficPolicy, corev1.ServiceExternalTrafficPolicyCluster,
		corev1.ServiceExternalTrafficPolicyLocal)
	if policy := spec.InternalTrafficPolicy; policy != nil {
		oneOf(&c, "spec.internalTrafficPolicy", *policy, corev1.ServiceInternalTrafficPolicyCluster,
			corev1.ServiceInternalTrafficPolicyLocal)
	}
	c.servicePorts(spec)
	return c
}

func (c *checker) servicePorts(spec *corev1.ServiceSpec) {
	c.require(len(spec.Ports) > 0, "spec.ports", "", "a list of at least one port")
	names := map[string]bool{}
	for i, port := range spec.Ports {
		field := fmt.Sprintf("spec.ports[%d].", i)
		c.port(field+"port", port.Port)
		c.protocol(field+"protocol", port.Protocol)
		c.require(!names[port.Name], field+"name", port.Name, "different from the other ports' names")
		c.require(port.Name == "" || len(validation.IsDNS1123Label(port.Name)) == 0, field+"name", port.Name,
			"a lower-case DNS label")
		names[port.Name] = true
		if port.NodePort != 0 {
			c.port(field+"nodePort", port.NodePort)
		} else if spec.Type == corev1.ServiceTypeNodePort {
			*c = append(*c, complaint{
				field, "it has no NodePort until you add " + field + "nodePort, which a cluster would allocate", true,
			})
		}
	}
}

func checkSlice(slice *discoveryv1.EndpointSlice) []complaint {
	var c checker
	if slice.AddressType == discoveryv1.AddressTypeFQDN {
		return nil
	}
	family, known := object.ReadAddressType(slice.AddressType)
	c.require(known, "addressType", string(slice.AddressType), "IPv4 or IPv6")
	if !known {
		return c
	}
	if slice.Labels[discoveryv1.LabelServiceName] == "" {
		c = append(c, complaint{
			"metadata", "it belongs to no Service until you add the label " + discoveryv1.LabelServiceName, true,
		})
	}
	for i, port := range slice.Ports {
		slice.Ports[i].Name = cmp.Or(port.Name, new("")) // the API server's default
		if port.Port != nil {
			c.port(fmt.Sprintf("ports[%d].port", i), *port.Port)
		}
		if port.Protocol != nil {
			c.protocol(fmt.Sprintf("ports[%d].protocol", i), *port.Protocol)
		}
	}
	for i, endpoint := range slice.Endpoints {
		text := cmp.Or(endpoint.Addresses...)
		if addr, ok := object.ParseEndpoint(text); !ok || model.FamilyOf(addr) != family {
			c.require(false, fmt.Sprintf("endpoints[%d].addresses", i), text,
				"a unicast "+family.String()+" address, neither loopback nor link-local")
		}
	}
	return c
}

// placePod puts a pod that names no node on this one, as a scheduler would.
func placePod(nodeName string) func(*corev1.Pod) []complaint {
	return func(pod *corev1.Pod) []complaint {
		pod.Spec.NodeName = cmp.Or(pod.Spec.NodeName, nodeName)
		return nil
	}
}
