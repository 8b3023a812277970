package differential

import (
	"fmt"
	"math/rand/v2"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

// A scenario makes one Service. It is played in both worlds, with the same result.
type scenario func(w *world, s *lab.Service)

func zoned(e lab.Endpoint, zone string) lab.Endpoint {
	e.Hints = &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: zone}}}
	return e
}

func forNode(e lab.Endpoint, node string) lab.Endpoint {
	e.Hints = &discoveryv1.EndpointHints{ForNodes: []discoveryv1.ForNode{{Name: node}}}
	return e
}

// written holds the behaviours that Kubernetes' own network tests look for.
var written = map[string]scenario{
	"basic":        func(w *world, s *lab.Service) { s.SetEndpoints(w.near, w.far).WithLoadBalancer().WithExternalIPs() },
	"hairpin":      func(w *world, s *lab.Service) { s.SetEndpoints(w.self).WithLoadBalancer().WithExternalLocal() },
	"host-network": func(w *world, s *lab.Service) { s.SetEndpoints(w.onNode1, w.onNode2).WithNodePort() },
	"external":     func(w *world, s *lab.Service) { s.SetEndpoints(w.external).WithNodePort() },
	"no-endpoints": func(_ *world, s *lab.Service) { s.WithLoadBalancer().WithExternalIPs() },
	"unready":      func(w *world, s *lab.Service) { s.SetEndpoints(w.near.Unready(), w.far).WithNodePort() },
	"all-unready": func(w *world, s *lab.Service) {
		s.SetEndpoints(w.near.Unready()).WithLoadBalancer().WithExternalLocal()
	},
	"terminating": func(w *world, s *lab.Service) {
		s.SetEndpoints(w.near.Terminating(), w.far.Terminating()).WithNodePort()
	},
	"terminating-beside-ready": func(w *world, s *lab.Service) {
		s.SetEndpoints(w.near.Terminating(), w.far).WithLoadBalancer().WithExternalLocal()
	},
	"external-local": func(w *world, s *lab.Service) {
		s.SetEndpoints(w.near, w.far).WithLoadBalancer().WithExternalIPs().WithExternalLocal()
	},
	"external-local-elsewhere": func(w *world, s *lab.Service) {
		s.SetEndpoints(w.far).WithLoadBalancer().WithExternalLocal()
	},
	"internal-local": func(w *world, s *lab.Service) {
		s.SetEndpoints(w.near, w.onNode2).WithNodePort().WithInternalLocal()
	},
	"internal-local-elsewhere": func(w *world, s *lab.Service) { s.SetEndpoints(w.far).WithNodePort().WithInternalLocal() },
	"source-ranges": func(w *world, s *lab.Service) {
		s.SetEndpoints(w.far).WithLoadBalancer().Spec.LoadBalancerSourceRanges = lab.OutsideNetwork.Strings()
	},
	"source-ranges-without-endpoints": func(_ *world, s *lab.Service) {
		s.WithLoadBalancer().Spec.LoadBalancerSourceRanges = []string{lab.NodeNetwork.IPv4.String()}
	},
	"proxy-mode-balancer": func(w *world, s *lab.Service) {
		ingresses := s.SetEndpoints(w.near).WithLoadBalancer().Status.LoadBalancer.Ingress
		for i := range ingresses {
			ingresses[i].IPMode = new(corev1.LoadBalancerIPModeProxy)
		}
	},
	"zone-hints": func(w *world, s *lab.Service) {
		s.SetEndpoints(zoned(w.near, "zone-2"), zoned(w.far, "zone-1")).WithNodePort()
	},
	"incomplete-hints": func(w *world, s *lab.Service) { s.SetEndpoints(zoned(w.near, "zone-1"), w.far) },
	"node-hints":       func(w *world, s *lab.Service) { s.SetEndpoints(forNode(w.near, "node1"), forNode(w.far, "node2")) },
	"several-slices":   func(w *world, s *lab.Service) { s.SetEndpoints(w.far, w.otherPort) },
	"one-protocol": func(w *world, s *lab.Service) {
		s.Spec.Ports = s.Spec.Ports[:1]
		s.SetEndpoints(w.far).WithLoadBalancer()
	},
	"ipv6-only": func(w *world, s *lab.Service) { lab.KeepFamily(&s.SetEndpoints(w.far).WithNodePort().Spec, lab.IPv6) },
	"another-proxy": func(w *world, s *lab.Service) {
		s.SetEndpoints(w.far).WithNodePort().Labels["service.kubernetes.io/service-proxy-name"] = "other"
	},
}

func randomScenario(seed uint64) (string, scenario) {
	return fmt.Sprint("random-", seed), func(w *world, s *lab.Service) {
		random := rand.New(rand.NewPCG(seed, 0))
		chance := func(oneIn int) bool { return random.IntN(oneIn) == 0 }
		candidates := []lab.Endpoint{w.self, w.near, w.far, w.otherPort, w.onNode1, w.onNode2, w.external}
		hinted := chance(3)
		for _, i := range random.Perm(len(candidates))[:random.IntN(4)] {
			endpoint := candidates[i]
			for _, condition := range []**bool{&endpoint.Conditions.Ready, &endpoint.Conditions.Serving,
				&endpoint.Conditions.Terminating} {
				*condition = []*bool{nil, new(true), new(false)}[random.IntN(3)]
			}
			if hinted && !chance(6) {
				endpoint = []func(lab.Endpoint, string) lab.Endpoint{zoned, zoned, forNode}[seed%3](endpoint,
					fmt.Sprint([]string{"zone-", "zone-", "node"}[seed%3], 1+random.IntN(2)))
			}
			s.Endpoints = append(s.Endpoints, endpoint)
		}
		s.WithLoadBalancer()
		if chance(3) {
			s.Spec.LoadBalancerSourceRanges = []lab.Network{lab.OutsideNetwork, lab.PodNetwork,
				lab.NodeNetwork}[random.IntN(3)].Strings()
		}
		for _, option := range []func() *lab.Service{s.WithExternalIPs, s.WithExternalLocal, s.WithInternalLocal} {
			if chance(2) {
				option()
			}
		}
	}
}
