package inspect

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

// Services is the report of `sluice services`.
type Services struct {
	Ports []Port `json:"ports"`
	// detailed gives each endpoint a line of its own.
	detailed bool
}

// Port is one port of a Service in one family.
type Port struct {
	Service         string     `json:"service"`
	Port            string     `json:"port"`
	Protocol        string     `json:"protocol"`
	Family          string     `json:"family"`
	Lane            string     `json:"lane"`
	LaneReason      string     `json:"laneReason"`
	AffinitySeconds int        `json:"affinitySeconds"`
	InternalPolicy  string     `json:"internalTrafficPolicy"`
	ExternalPolicy  string     `json:"externalTrafficPolicy"`
	Frontends       []Frontend `json:"frontends"`
	Endpoints       []Endpoint `json:"endpoints"`
}

// Frontend is where a port answers. A NodePort has the unspecified address.
type Frontend struct {
	Kind    string `json:"kind"`
	Address string `json:"address"`
}

// Endpoint is an endpoint of a port.
type Endpoint struct {
	Address string `json:"address"`
	// Sets names the traffic policies whose new flows may go to it.
	Sets []string `json:"sets"`
	// State is ready, terminating or unready. Only the daemon knows it.
	State string `json:"state,omitempty"`
}

// Services reports on the Service "namespace/name", or on all when that is empty.
func (n *Node) Services(ctx context.Context, service string) (*Services, error) {
	if n.kernel == nil {
		return nil, errNotSynced
	}
	ports, err := n.kernel.Ports()
	if err != nil {
		return nil, err
	}
	known := map[model.PortID][]admin.Endpoint{}
	if n.daemon != nil {
		endpoints, _ := admin.FetchEndpoints(ctx, n.stateDir, service) // the maps say enough without
		for _, endpoint := range endpoints {
			known[endpoint.Port] = append(known[endpoint.Port], endpoint)
		}
	}
	report := &Services{Ports: []Port{}, detailed: service != ""}
	for i := range ports {
		if port := &ports[i]; service == "" || port.Key.Service.String() == service {
			report.Ports = append(report.Ports, describePort(port, known[port.ID]))
		}
	}
	if service != "" && len(report.Ports) == 0 {
		return nil, fmt.Errorf("this node serves no Service %q", service)
	}
	return report, nil
}

func describePort(port *datapath.Port, known []admin.Endpoint) Port {
	policies := map[bool]string{false: model.ClusterSet.String(), true: model.LocalSet.String()}
	p := Port{
		Service: port.Key.Service.String(), Port: port.Key.Name, Protocol: port.Key.Protocol.String(), Family: port.Key.Family.String(),
		Lane: port.Lane.String(), LaneReason: string(port.LaneReason), AffinitySeconds: int(port.Affinity.Seconds()),
		InternalPolicy: policies[port.InternalLocal], ExternalPolicy: policies[port.ExternalLocal],
		Frontends: []Frontend{}, Endpoints: []Endpoint{},
	}
	for _, frontend := range port.Frontends {
		p.Frontends = append(p.Frontends, Frontend{frontend.Kind.String(), frontend.Addr.String()})
	}
	states, addrs := map[netip.AddrPort]string{}, slices.Concat(port.Cluster, port.Local)
	for _, endpoint := range known {
		if addr, err := netip.ParseAddrPort(endpoint.Address); err == nil {
			states[addr], addrs = stateOf(endpoint), append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.AddrPort.Compare)
	for _, addr := range slices.Compact(addrs) {
		endpoint := Endpoint{Address: addr.String(), Sets: []string{}, State: states[addr]}
		for set, members := range [...][]netip.AddrPort{port.Cluster, port.Local} {
			if _, in := slices.BinarySearchFunc(members, addr, netip.AddrPort.Compare); in {
				endpoint.Sets = append(endpoint.Sets, model.Set(set).String())
			}
		}
		p.Endpoints = append(p.Endpoints, endpoint)
	}
	return p
}

func stateOf(endpoint admin.Endpoint) string {
	switch {
	case endpoint.Ready:
		return "ready"
	case endpoint.Terminating && endpoint.Serving:
		return "terminating"
	}
	return "unready"
}

// OK implements Report.
func (*Services) OK() bool { return true }

// WriteText implements Report.
func (s *Services) WriteText(t *Table) {
	if s.detailed {
		for i := range s.Ports {
			s.Ports[i].writeDetails(t)
		}
		return
	}
	t.Row("SERVICE", "PORT", "PROTOCOL", "FRONTENDS", "ENDPOINTS", "LANE")
	for i := range s.Ports {
		p := &s.Ports[i]
		var frontends, usable []string
		for _, frontend := range p.Frontends {
			frontends = append(frontends, frontend.Address)
		}
		for _, endpoint := range p.Endpoints {
			if len(endpoint.Sets) > 0 {
				usable = append(usable, endpoint.Address)
			}
		}
		t.Row(p.Service, orDash(p.Port), p.Protocol, abridge(frontends, 2), abridge(usable, 2), p.Lane+" ("+p.LaneReason+")")
	}
}

func (p *Port) writeDetails(t *Table) {
	t.Row(fmt.Sprintf("%s port %s, %s over %s", p.Service, cmp.Or(p.Port, "(unnamed)"), p.Protocol, p.Family))
	t.Row("  Lane:", p.Lane+" ("+p.LaneReason+")")
	t.Row("  Traffic policy:", "internal "+p.InternalPolicy+", external "+p.ExternalPolicy)
	if p.AffinitySeconds > 0 {
		t.Row("  Affinity:", fmt.Sprintf("ClientIP, %d s", p.AffinitySeconds))
	}
	for _, frontend := range p.Frontends {
		t.Row("  "+frontend.Kind+":", frontend.Address)
	}
	for _, endpoint := range p.Endpoints {
		t.Row("  Endpoint:", endpoint.Address, orDash(endpoint.State), "used by: "+orDash(strings.Join(endpoint.Sets, ", ")))
	}
}
