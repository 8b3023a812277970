package compat

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// site is a node with a client pod, and two sets of servers that are each spread over both nodes.
type site struct {
	*lab.Lab
	client *lab.Pod
	// Services start with the first servers. Those go on answering once replaced, so that stale state shows.
	first, replacements []*lab.Server
}

func newSite(t *testing.T) *site {
	s := &site{Lab: lab.New(t, lab.Options{})}
	s.client = s.Node1.AddPod(t, "client")
	for i := range 4 {
		s.first = append(s.first, s.Nodes[i%2].AddPod(t, fmt.Sprint("first-", i)).Serve(t, 8080))
	}
	for i, node := range s.Nodes {
		s.replacements = append(s.replacements, node.AddPod(t, fmt.Sprint("replacement-", i)).Serve(t, 8080))
	}
	return s
}

func backends(servers []*lab.Server) (all []lab.Backend) {
	for _, server := range servers {
		all = append(all, server)
	}
	return all
}

// pair is a NodePort Service on each lane, and every way to reach them.
type pair struct {
	services []*lab.Service
	paths    []path
}

// path is one way for a client to reach a Service.
type path struct {
	service  *lab.Service
	from     *lab.Host
	protocol lab.Protocol
	to       netip.AddrPort
}

func (p path) String() string {
	return fmt.Sprintf("%s from %s to %s at %s", p.protocol, p.from.Name(), p.service.Name, p.to)
}

func (p path) localhost() bool { return p.to.Addr().IsLoopback() }

// relayed reports whether the path's flows start in Go. A localhost NodePort has no direct lane.
func (p path) relayed() bool {
	return p.localhost() || p.service.Annotations[lab.LaneAnnotation] == "relay"
}

func (s *site) addPair(t *testing.T, name string, options ...func(*lab.Service)) pair {
	var added pair
	for _, lane := range []string{"relay", "direct"} {
		service := s.Service(name+"-"+lane, backends(s.first)...).WithNodePort().WithLane(lane)
		for _, option := range options {
			option(service)
		}
		s.Apply(t, service)
		added.services = append(added.services, service)
		for _, family := range lab.Families {
			for _, protocol := range lab.Protocols {
				added.paths = append(added.paths,
					path{service, s.client.Host, protocol, service.ClusterIP(family)},
					path{service, s.Outside, protocol, service.NodePort(s.Node1.IP(family))},
					path{service, s.Node1.Host, protocol, service.ClusterIP(family)},
					path{service, s.Node1.Host, protocol, service.NodePort(lab.Loopback.IP(family))})
			}
		}
	}
	return added
}

func where[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(one T) bool { return !keep(one) })
}

// flow is an open connection or UDP socket, and what its server first said of it.
type flow struct {
	path
	conn  *lab.Conn
	reply lab.Reply
}

func open(t *testing.T, paths []path) (flows []flow) {
	t.Helper()
	for _, p := range paths {
		conn, err := p.from.Dial(p.protocol, p.to, lab.Patience)
		if err != nil {
			t.Fatalf("%s: %v", p, err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		reply, err := conn.Ask()
		if err != nil {
			t.Fatalf("%s: %v", p, err)
		}
		flows = append(flows, flow{p, conn, reply})
	}
	return flows
}

// answeredBy returns an error unless one of the servers answered.
func answeredBy(servers []*lab.Server, reply lab.Reply, err error) error {
	if err == nil && !slices.ContainsFunc(servers, func(s *lab.Server) bool { return s.Host.Name() == reply.Server }) {
		return fmt.Errorf("%s answered", reply.Server)
	}
	return err
}

// replaceEndpoints gives the Services all new endpoints, and waits until every path leads to those. The UDP flows
// among the given ones must follow.
func (s *site) replaceEndpoints(t *testing.T, p pair, flows []flow) {
	t.Helper()
	for _, service := range p.services {
		s.Apply(t, service.SetEndpoints(backends(s.replacements)...))
	}
	for _, path := range p.paths {
		lab.Eventually(t, fmt.Sprintf("%s to reach a new endpoint", path), func() error {
			reply, err := path.from.Probe(path.protocol, path.to, lab.Brief)
			return answeredBy(s.replacements, reply, err)
		})
	}
	for _, f := range where(flows, func(f flow) bool { return f.protocol == lab.UDP }) {
		f.conn.Timeout = lab.Brief
		lab.Eventually(t, fmt.Sprintf("the old flow of %s to leave its deleted endpoint", f), func() error {
			reply, err := f.conn.Ask()
			return answeredBy(s.replacements, reply, err)
		})
	}
}

// expectRelayed fails t unless the running daemon takes new flows on each path of the relay lane.
func (s *site) expectRelayed(t *testing.T, paths []path) {
	t.Helper()
	for _, p := range where(paths, func(p path) bool { return p.relayed() && !p.localhost() }) {
		relayed := func() float64 {
			return s.Node1.Metrics(t).Sum("sluice_relay_flows_total", "protocol="+string(p.protocol))
		}
		before := relayed()
		lab.Eventually(t, fmt.Sprintf("%s to be relayed", p), func() error {
			p.from.Ask(t, p.protocol, p.to)
			if relayed() == before {
				return errors.New("the relay has counted no new flow")
			}
			return nil
		})
	}
}

// succession is how one daemon gives way to another.
type succession string

const (
	byTakeover   succession = "takeover"
	afterSIGTERM succession = "SIGTERM"
	afterSIGKILL succession = "SIGKILL"
)

// replace returns once a daemon of the next build serves the node, and the old one has exited.
func (how succession) replace(t *testing.T, old *lab.Sluice, next build, flags ...string) *lab.Sluice {
	t.Helper()
	switch how {
	case byTakeover:
		successor := next.start(t, old.Node, flags...)
		old.Stop(t)
		return successor
	case afterSIGTERM:
		old.Stop(t)
	case afterSIGKILL:
		old.Kill()
	}
	return next.start(t, old.Node, flags...)
}
