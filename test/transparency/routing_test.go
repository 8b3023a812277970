package transparency

import (
	"fmt"
	"slices"
	"testing"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

func TestRoutingAndMarks(t *testing.T) {
	t.Parallel()
	inTurn(t, usual, []scenario{
		{"TheNodeGetsNoRoutingRuleAndNoMark", theNodeGetsNoRoutingRuleAndNoMark},
		{"TheEndpointSeesTheClientsOwnPort", theEndpointSeesTheClientsOwnPort},
		{"MarksOfOtherSoftwareChangeNothing", marksOfOtherSoftwareChangeNothing},
		{"APodIsRoutedOnlyByIncomingLink", aPodIsRoutedOnlyByIncomingLink},
		{"MasqueradingPicksTheEndpointsSubnet", masqueradingPicksTheEndpointsSubnet},
		{"ABridgeSendsNoRedirects", aBridgeSendsNoRedirects},
		{"AnEndpointIsAlsoAnExternalIP", anEndpointIsAlsoAnExternalIP},
		{"ASegmentOfAnUnknownConnectionIsReset", aSegmentOfAnUnknownConnectionIsReset},
	})
}

func theNodeGetsNoRoutingRuleAndNoMark(t *testing.T, w *world) {
	var chains []string
	for _, hook := range []string{"prerouting", "input", "forward", "output", "postrouting"} {
		chains = append(chains, chain("filter "+hook+" 0", "meta mark != 0 counter", "ct mark != 0 counter"))
	}
	marked := addTable(t, w.node.Host, chains...)
	// kube-proxy does mark the flows that it masquerades, which these are not.
	between(w.pod.Host, w.web.ClusterIP).expect(t, lab.Answered)
	if count := marked.packets(t); count > 0 {
		t.Errorf("netfilter's hooks saw a mark %d times", count)
	}

	// The other node runs no proxy, and so has the kernel's rules alone.
	for _, family := range []string{"-4", "-6"} {
		got, want := w.node.Exec(t, "ip", family, "rule"), w.Node2.Exec(t, "ip", family, "rule")
		if got != want {
			t.Errorf("the node's routing rules are:\n%swant:\n%s", got, want)
		}
	}
}

func theEndpointSeesTheClientsOwnPort(t *testing.T, w *world) {
	local := w.Service("local", w.node.AddPod(t, "local").Serve(t, serverPort)).WithNodePort().WithExternalLocal()
	w.publish(t, local)
	for _, p := range slices.Concat(between(w.pod.Host, w.web.ClusterIP), between(w.Outside, w.nodePort(local))) {
		conn, reply := p.from.Open(t, p.protocol, p.to)
		if reply.Source != conn.Source() {
			t.Errorf("%s: the endpoint saw %s, want %s", p, reply.Source, conn.Source())
		}
	}
}

func marksOfOtherSoftwareChangeNothing(t *testing.T, w *world) {
	for name, rule := range map[string]string{
		"ManyBits":    "meta mark set 0x1bd21", // NetBird's mark.
		"Overwritten": "meta mark set 0x80",
		"Restored":    "meta mark set ct mark",
	} {
		t.Run(name, func(t *testing.T) {
			addTable(t, w.node.Host, chain("filter prerouting -150", rule), chain("route output -150", rule))
			noService := at(w.server.Host.Addresses, serverPort)
			slices.Concat(between(w.pod.Host, noService), between(w.node.Host, noService)).expect(t, lab.Answered)
			w.everyClient(w.web).expectNoDelay(t)
		})
	}
}

// With security groups for pods on EKS, the main table has no route to a pod.
func aPodIsRoutedOnlyByIncomingLink(t *testing.T, w *world) {
	const podTable = 101
	pod := w.node.AddPod(t, "own-table")
	for _, family := range lab.Families {
		route := netlab.Route{To: netlab.Only(pod.IP(family)), Link: pod.NodeLink}
		lab.Must(t, w.node.DeleteRoute(route))
		route.Table = podTable
		lab.Must(t, w.node.SetRoutes(route))
		rule := fmt.Sprintf("priority 10 iif %s lookup %d", lab.Uplink, podTable)
		addRoutingRule(t, w.node.Host, pod.IP(family), rule)
	}
	service := w.Service("own-table", pod.Serve(t, serverPort)).WithNodePort().WithExternalLocal()
	w.publish(t, service)

	between(pod.Host, w.web.ClusterIP).expectSource(t, pod.Addresses)
	between(w.Outside, w.nodePort(service)).expectSource(t, w.Outside.Addresses)
}

func masqueradingPicksTheEndpointsSubnet(t *testing.T, w *world) {
	own, far := spareNetwork.Nth(11), spareNetwork.Nth(50)
	neighbour := w.AddNeighbour(t, "second-subnet", 50)
	hold(t, neighbour, lab.Uplink, within(spareNetwork, far)...)
	hold(t, w.node.Host, lab.Uplink, within(spareNetwork, own)...)
	service := w.Service("second-subnet", serveAt(t, neighbour, "neighbour", far, serverPort)).WithNodePort()
	w.publish(t, service)
	w.everyClient(service).expectSource(t, own)
}

// A node that routes a packet back out of the link it came in on sends a redirect. Those use up its allowance of ICMP
// errors, which a policy engine needs for its rejections. A packet that conntrack translates on a bridge stays bridged.
func aBridgeSendsNoRedirects(t *testing.T, w *world) {
	client, server := w.node.AddBridgedPod(t, "bridged-client"), w.node.AddBridgedPod(t, "bridged-server")
	lab.Must(t, w.node.SetSysctls("net.ipv4.conf.all.send_redirects=1"))
	service := w.Service("bridged", server.Serve(t, serverPort))
	w.publish(t, service)
	redirects := addTable(t, w.node.Host,
		chain("filter output 0", "icmp type redirect counter", "icmpv6 type nd-redirect counter"))

	for range 5 {
		between(client.Host, service.ClusterIP).expectSource(t, client.Addresses)
	}
	if count := redirects.packets(t); count > 0 {
		t.Errorf("the node sent %d redirects", count)
	}
}

// A packet is translated once, even if the endpoint's address and port are a frontend's too.
func anEndpointIsAlsoAnExternalIP(t *testing.T, w *world) {
	const port = 8443
	var services []*lab.Service
	var all paths
	for _, host := range []*lab.Host{w.node.Host, w.AddNeighbour(t, "appliance", 51)} {
		service := onPort(w.Service("on-"+host.Name(), host.Serve(t, port)), port).WithNodePort()
		service.Spec.ExternalIPs = host.Strings()
		services = append(services, service)
		external := at(host.Addresses, port)
		all = slices.Concat(all, w.everyClient(service), between(w.pod.Host, external), between(w.node.Host, external))
	}
	w.publish(t, services...)
	all.expect(t, lab.Answered)
}

// When a balancer's address fails over, its connections arrive in mid-stream. A reset makes their clients reconnect.
func aSegmentOfAnUnknownConnectionIsReset(t *testing.T, w *world) {
	hold(t, w.Node2.Host, "lo", alone(balancerIPs(w.web))...)
	serveAt(t, w.Node2.Host, "old-holder", balancerIPs(w.web), lab.ServicePort)
	w.EnterAt(t, w.Node2)
	t.Cleanup(func() { w.EnterAt(t, w.node) })
	all := between(w.Outside, w.web.LoadBalancerIP).only(lab.TCP)
	conns := map[path]*lab.Conn{}
	for _, p := range all {
		conns[p], _ = p.from.Open(t, p.protocol, p.to)
	}

	w.EnterAt(t, w.node)
	all.check(t, func(p path) error {
		_, err := conns[p].Ask()
		if lab.OutcomeOf(err) != lab.Reset {
			return fmt.Errorf("%s, want %s", lab.OutcomeOf(err), lab.Reset)
		}
		return nil
	})
}
