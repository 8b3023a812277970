// Package balancing tests the balancing annotations, with real packets through a real daemon.
package balancing

import (
	"fmt"
	"maps"
	"net/netip"
	"testing"

	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	algorithm = "sluice/lb-algorithm"
	slowStart = "sluice/slow-start"
	hold      = "sluice/hold"
	proxy     = "sluice/proxy-protocol"
)

type notes = map[string]string

// site is a lab with a client, and four servers whose ports differ, so that each has slices of its own.
type site struct {
	*lab.Lab
	client  *lab.Pod
	servers []*lab.Server
}

func newSite(t *testing.T, options lab.Options) *site {
	s := &site{Lab: lab.New(t, options)}
	s.client = s.Node1.AddPod(t, "client")
	for i := range 4 {
		s.servers = append(s.servers, s.Nodes[i%2].AddPod(t, nameOf(i)).Serve(t, 8080+i))
	}
	return s
}

func nameOf(server int) string { return fmt.Sprint("web-", server) }

// service builds one with the first few servers.
func (s *site) service(name string, servers int, annotations notes) *lab.Service {
	service := s.Service(name)
	maps.Copy(service.Annotations, annotations)
	for _, server := range s.servers[:servers] {
		service.Endpoints = append(service.Endpoints, server.Endpoint())
	}
	return service
}

// weighted returns a Service and its slices, with a weight for each endpoint. An empty one is left unstated.
func weighted(service *lab.Service, weights ...string) []lab.Object {
	objects := []lab.Object{service.Service}
	for i, slice := range service.Slices() {
		if len(weights) > 0 && weights[i%len(weights)] != "" {
			slice.Annotations = notes{"sluice/weight": weights[i%len(weights)]}
		}
		objects = append(objects, slice)
	}
	return objects
}

func forZone(endpoint lab.Endpoint, zone string) lab.Endpoint {
	endpoint.Hints = &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: zone}}}
	return endpoint
}

type endpointReport struct {
	Address, State   string
	Sets             []string
	Weight           int
	OpenFlows        int
	SlowStartSeconds float64
}

// endpoints returns what `sluice services` says of one port's endpoints, by their port numbers.
func endpoints(
	t *testing.T, node *lab.Node, service *lab.Service, protocol lab.Protocol, family lab.Family,
) map[int]endpointReport {
	report := lab.Inspect[struct {
		Ports []struct {
			Protocol, Family string
			Endpoints        []endpointReport
		}
	}](t, node, "services", "default/"+service.Name)
	found := map[int]endpointReport{}
	for _, port := range report.Ports {
		if port.Protocol == string(protocol) && port.Family == string(family) {
			for _, endpoint := range port.Endpoints {
				found[int(netip.MustParseAddrPort(endpoint.Address).Port())-8080] = endpoint
			}
		}
	}
	return found
}
