package inspect

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Services reports on those that the query selects.
func (n *Node) Services(ctx context.Context, query report.ServiceQuery) (*report.Services, error) {
	if n.kernel == nil {
		return nil, errNotSynced
	}
	if query.Pod != "" && n.daemon == nil {
		return nil, n.errNoNames()
	}
	ports, err := n.kernel.Ports()
	if err != nil {
		return nil, err
	}
	flows, err := n.flowsOf(query.Service)
	if err != nil {
		return nil, err
	}
	open := countOpenFlows(flows)
	known := map[model.PortID][]admin.Endpoint{}
	if n.daemon != nil {
		endpoints, _ := admin.FetchEndpoints(ctx, n.stateDir, query.Service) // the maps say enough without
		for _, endpoint := range endpoints {
			known[endpoint.Port] = append(known[endpoint.Port], endpoint)
		}
	}
	found := &report.Services{Ports: []report.Port{}, Detailed: query.IsNarrow()}
	obstacle := n.kernel.RelayObstacle()
	for i := range ports {
		if !report.Selects(query.Service, ports[i].Key.Service.String()) {
			continue
		}
		// A connection that needs a PROXY header has no direct lane.
		if obstacle != "" && ports[i].Lane == model.Relay && ports[i].Balancing.Proxy == 0 {
			ports[i].Lane, ports[i].LaneReason = model.Direct, obstacle
		}
		if port := describePort(&ports[i], known[ports[i].ID], open); query.Admits(&port) {
			found.Ports = append(found.Ports, port)
		}
	}
	if query.IsNarrow() && len(found.Ports) == 0 {
		return nil, fmt.Errorf("this node serves no Service %s", query)
	}
	return found, nil
}

func describePort(port *datapath.Port, known []admin.Endpoint, open map[memberID]int) report.Port {
	policies := map[bool]string{false: model.ClusterSet.String(), true: model.LocalSet.String()}
	p := report.Port{
		Service: port.Key.Service.String(), Port: port.Key.Name, Protocol: port.Key.Protocol.String(),
		Family: port.Key.Family.String(),
		Lane:   port.Lane.String(), LaneReason: string(port.LaneReason), AffinitySeconds: int(port.Affinity.Seconds()),
		InternalPolicy: policies[port.InternalLocal], ExternalPolicy: policies[port.ExternalLocal],
		Balancing: describeBalancing(port.Balancing), Frontends: []report.Frontend{}, Endpoints: []report.Endpoint{},
	}
	for _, frontend := range port.Frontends {
		p.Frontends = append(p.Frontends, report.Frontend{Kind: frontend.Kind.String(), Address: frontend.Addr.String()})
	}
	listed, addrs := map[netip.AddrPort]*admin.Endpoint{}, slices.Collect(maps.Keys(port.Members))
	for _, endpoint := range known {
		if addr, err := netip.ParseAddrPort(endpoint.Address); err == nil {
			listed[addr], addrs = &endpoint, append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.AddrPort.Compare)
	for _, addr := range slices.Compact(addrs) {
		member := port.Members[addr]
		endpoint := report.Endpoint{
			Address: addr.String(), Sets: []string{}, Weight: member.Weight,
			OpenFlows: open[memberID{port.ID, addr}], SlowStartSeconds: member.Warming.Seconds(),
			Health: describeHealth(member.Health),
		}
		if known := listed[addr]; known != nil {
			endpoint.State, endpoint.Owner = stateOf(known), known.Owner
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

func stateOf(endpoint *admin.Endpoint) string {
	switch {
	case endpoint.Ready:
		return "ready"
	case endpoint.Terminating && endpoint.Serving:
		return "terminating"
	}
	return "unready"
}

func describeHealth(h datapath.Health) report.Health {
	return report.Health{
		Failures: h.Failures, Cause: string(h.Cause), FailingSeconds: h.Since.Seconds(), Avoided: h.Avoided,
		AvoidedBy: h.AvoidedBy,
	}
}
