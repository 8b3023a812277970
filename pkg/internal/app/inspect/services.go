package inspect

import (
	"cmp"
	"context"
	"fmt"
	"maps"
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
	Balancing       Balancing  `json:"balancing"`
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
	// Sets names the traffic policies whose new flows may go to it. Spare is for an endpoint that topology
	// hints do not prefer, which gets flows only while all the preferred ones fail.
	Sets []string `json:"sets"`
	// State is ready, terminating or unready. Only the daemon knows it.
	State  string `json:"state,omitempty"`
	Weight uint16 `json:"weight"`
	// OpenFlows counts those of this node.
	OpenFlows int `json:"openFlows"`
	// SlowStartSeconds is how long it has left to reach its full share.
	SlowStartSeconds float64 `json:"slowStartSeconds,omitempty"`
	// Avoided is true while new flows keep from it, because it has been failing.
	Avoided bool `json:"avoided,omitempty"`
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
	flows, err := n.kernel.Flows()
	if err != nil {
		return nil, err
	}
	open := countOpenFlows(flows)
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
			report.Ports = append(report.Ports, describePort(port, known[port.ID], open))
		}
	}
	if service != "" && len(report.Ports) == 0 {
		return nil, fmt.Errorf("this node serves no Service %q", service)
	}
	return report, nil
}

func describePort(port *datapath.Port, known []admin.Endpoint, open map[memberID]int) Port {
	policies := map[bool]string{false: model.ClusterSet.String(), true: model.LocalSet.String()}
	p := Port{
		Service: port.Key.Service.String(), Port: port.Key.Name, Protocol: port.Key.Protocol.String(), Family: port.Key.Family.String(),
		Lane: port.Lane.String(), LaneReason: string(port.LaneReason), AffinitySeconds: int(port.Affinity.Seconds()),
		InternalPolicy: policies[port.InternalLocal], ExternalPolicy: policies[port.ExternalLocal],
		Balancing: describeBalancing(port.Balancing), Frontends: []Frontend{}, Endpoints: []Endpoint{},
	}
	for _, frontend := range port.Frontends {
		p.Frontends = append(p.Frontends, Frontend{frontend.Kind.String(), frontend.Addr.String()})
	}
	states, addrs := map[netip.AddrPort]string{}, slices.Collect(maps.Keys(port.Members))
	for _, endpoint := range known {
		if addr, err := netip.ParseAddrPort(endpoint.Address); err == nil {
			states[addr], addrs = stateOf(endpoint), append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.AddrPort.Compare)
	for _, addr := range slices.Compact(addrs) {
		member := port.Members[addr]
		endpoint := Endpoint{
			Address: addr.String(), Sets: []string{}, State: states[addr], Weight: member.Weight,
			OpenFlows: open[memberID{port.ID, addr}], SlowStartSeconds: member.Warming.Seconds(), Avoided: member.Avoided,
		}
		for set, members := range [...][]netip.AddrPort{port.Cluster, port.Local, port.Spare} {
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
			if len(endpoint.Sets) > 0 && endpoint.Sets[0] != model.SpareSet.String() {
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
	t.Row("  Balancing:", p.Balancing.String())
	if p.AffinitySeconds > 0 {
		t.Row("  Affinity:", fmt.Sprintf("ClientIP, %d s", p.AffinitySeconds))
	}
	for _, frontend := range p.Frontends {
		t.Row("  "+frontend.Kind+":", frontend.Address)
	}
	for _, endpoint := range p.Endpoints {
		t.Row("  Endpoint:", endpoint.Address, endpoint.condition(), fmt.Sprint("weight ", endpoint.Weight),
			fmt.Sprint(endpoint.OpenFlows, " open"), "used by: "+orDash(strings.Join(endpoint.Sets, ", ")))
	}
}

func (e *Endpoint) condition() string {
	words := []string{orDash(e.State)}
	if e.SlowStartSeconds > 0 && len(e.Sets) > 0 {
		words = append(words, "in slow start for "+secondsText(e.SlowStartSeconds))
	}
	if e.Avoided {
		words = append(words, "avoided")
	}
	return strings.Join(words, ", ")
}
