package translate

import (
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// Service returns what the node does for a Service. Pass a nil service for one that has been deleted. Where slices
// repeat an endpoint and nothing else decides, the first slice wins.
func (v *View) Service(name model.ServiceName, service *object.Service, from []*object.Slice) *model.Service {
	served := &model.Service{Name: name}
	if service == nil {
		return served
	}
	if service.Foreign || len(service.ClusterIPs) == 0 {
		served.Foreign, served.Headless, served.ExternalName = service.ClusterIPs, service.Headless, service.ExternalName
		return served
	}
	served.HealthCheckPort = service.HealthCheckPort
	served.Ports = make([]model.Port, 0, len(service.ClusterIPs)*len(service.Ports))
	wish := laneWish(service.Lane)
	balancing, _ := readBalancing(service.Balancing, v.settings.Algorithm)
	if balancing.Hold > 0 {
		served.UID = service.Balancing.UID
	}
	for _, clusterIP := range service.ClusterIPs {
		family := model.FamilyOf(clusterIP)
		sourceRanges := v.sourceRanges(service, family)
		for _, spec := range service.Ports {
			key := portKey(name, spec, family)
			port := model.Port{
				Key:           key,
				Frontends:     v.frontends(service, clusterIP, spec),
				Endpoints:     v.endpoints(key, from),
				InternalLocal: service.InternalLocal,
				ExternalLocal: service.ExternalLocal,
				SourceRanges:  sourceRanges,
				Affinity:      service.Affinity,
				Balancing:     v.balancingOf(spec.Protocol, balancing),
			}
			port.Lane, port.LaneReason = v.lane(&port, wish)
			port.DNS = port.Lane == model.Relay && port.Balancing.Proxy == 0 && v.settings.carriesDNS(key, spec.Port)
			port.Adaptive = v.isAdaptive(&port)
			served.Ports = append(served.Ports, port)
		}
	}
	return served
}

// CarriesDNS reports whether the settings name the port as DNS, whatever its lane.
func (s *Settings) CarriesDNS(port *model.Port) bool {
	return s.carriesDNS(port.Key, port.Frontends[0].Addr.Port())
}

func portKey(service model.ServiceName, spec object.ServicePort, family model.Family) model.PortKey {
	return model.PortKey{Service: service, Name: spec.Name, Protocol: spec.Protocol, Family: family}
}

// frontends lists the cluster IP first. An address that the Service names twice
// keeps its first kind, so an external IP cannot get round the source ranges.
func (v *View) frontends(service *object.Service, clusterIP netip.Addr, spec object.ServicePort) []model.Frontend {
	family := model.FamilyOf(clusterIP)
	var all []model.Frontend
	add := func(kind model.FrontendKind, port uint16, addrs ...netip.Addr) {
		for _, addr := range addrs {
			frontend := model.Frontend{Kind: kind, Addr: netip.AddrPortFrom(addr, port)}
			repeated := slices.ContainsFunc(all, func(other model.Frontend) bool { return other.Addr == frontend.Addr })
			if port != 0 && model.FamilyOf(addr) == family && !repeated {
				all = append(all, frontend)
			}
		}
	}
	add(model.ClusterIP, spec.Port, clusterIP)
	add(model.NodePort, spec.NodePort, family.Unspecified())
	add(model.LoadBalancer, spec.Port, service.BalancerIPs...)
	if !v.settings.NoExternalIPs {
		add(model.ExternalIP, spec.Port, service.ExternalIPs...)
	}
	return all
}

// sourceRanges returns nil where everyone is admitted.
func (v *View) sourceRanges(service *object.Service, family model.Family) []netip.Prefix {
	ranges := prefixesOf(family, service.SourceRanges)
	if slices.ContainsFunc(ranges, func(prefix netip.Prefix) bool { return prefix.Bits() == 0 }) {
		return nil
	}
	// A node that has the load balancer's IP on one of its own links uses that IP as the source when it connects to it.
	// So if the ranges admit the node, they must admit that IP too.
	if nodeIP, found := firstOf(family, v.Node.IPs); found && anyContains(ranges, nodeIP) {
		for _, addr := range service.BalancerIPs {
			if model.FamilyOf(addr) == family {
				ranges = append(ranges, netip.PrefixFrom(addr, addr.BitLen()))
			}
		}
	}
	slices.SortFunc(ranges, netip.Prefix.Compare)
	return slices.Compact(ranges)
}

func anyContains(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(prefix netip.Prefix) bool { return prefix.Contains(addr) })
}
