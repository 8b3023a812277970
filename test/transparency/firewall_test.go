package transparency

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestFirewall(t *testing.T) {
	t.Parallel()
	inTurn(t, usual, []scenario{
		{"ARuleClosesAFrontend", aRuleClosesAFrontend},
		{"AnAllowListOpensNodePortsBeforeDNAT", anAllowListOpensNodePortsBeforeDNAT},
		{"ForwardAcceptsOnlyWhatWasTranslated", forwardAcceptsOnlyWhatWasTranslated},
		{"ForwardBansAClient", forwardBansAClient},
		{"AStalePodObjectOpensNothing", aStalePodObjectOpensNothing},
		{"AClosedInputChainDelaysNothing", aClosedInputChainDelaysNothing},
		{"SourceRangesKeepEveryPacketFromTheEndpoint", sourceRangesKeepEveryPacketFromTheEndpoint},
		{"DefaultDenyDelaysNoLookup", defaultDenyDelaysNoLookup},
	})
}

// Before DNAT a rule sees the frontend in the packet, and afterwards in conntrack's original tuple.
func aRuleClosesAFrontend(t *testing.T, w *world) {
	var services []*lab.Service
	var closed, open paths
	var chains []string
	add := func(name string) *lab.Service {
		service := w.Service(name, w.server).WithLoadBalancer()
		services = append(services, service)
		open = append(open, between(w.pod.Host, service.ClusterIP)...)
		for _, client := range []*lab.Host{w.Outside, w.pod.Host} {
			closed = append(closed, between(client, w.nodePort(service))...)
			closed = append(closed, between(client, service.LoadBalancerIP)...)
		}
		return service
	}
	for name, priority := range map[string]string{"raw": "-300", "mangle": "-150", "just-before-dnat": "-110"} {
		service := add(name)
		chains = append(chains, chain("filter prerouting "+priority,
			fmt.Sprintf("meta l4proto { tcp, udp } th dport %d drop", service.Spec.Ports[0].NodePort),
			both("$ip daddr %s drop", balancerIPs(service))))
	}
	service := add("original-tuple")
	chains = append(chains, chain("filter forward 0",
		fmt.Sprintf("meta l4proto { tcp, udp } ct original proto-dst %d drop", service.Spec.Ports[0].NodePort),
		both("ct original $ip daddr %s drop", balancerIPs(service))))
	w.publish(t, services...)
	closed.expect(t, lab.Answered)

	addTable(t, w.node.Host, chains...)
	closed.expect(t, lab.Dropped)
	open.expect(t, lab.Answered)
}

// This is what a preDNAT policy of Calico writes.
func anAllowListOpensNodePortsBeforeDNAT(t *testing.T, w *world) {
	second, unlisted := w.Service("second", w.server).WithNodePort(), w.Service("unlisted", w.server).WithNodePort()
	w.publish(t, second, unlisted)
	addTable(t, w.node.Host, chain("filter prerouting -150",
		acceptReplies, acceptDiscovery,
		fmt.Sprintf("meta l4proto { tcp, udp } th dport { %d, %d } accept",
			w.web.Spec.Ports[0].NodePort, second.Spec.Ports[0].NodePort),
		"iifname "+lab.Uplink+" drop"))

	slices.Concat(between(w.Outside, w.nodePort(w.web)), between(w.Outside, w.nodePort(second))).expectNoDelay(t)
	between(w.Outside, w.nodePort(unlisted)).expect(t, lab.Dropped)
}

func forwardAcceptsOnlyWhatWasTranslated(t *testing.T, w *world) {
	addTable(t, w.node.Host, chain("filter forward 0", "ct status dnat accept", "drop"))
	w.everyClient(w.web).expectNoDelay(t)
	between(w.pod.Host, at(w.server.Host.Addresses, serverPort)).expect(t, lab.Dropped)
}

// No NetworkPolicy object tells of a ban list, or of an engine's own kinds of policy.
func forwardBansAClient(t *testing.T, w *world) {
	banned := w.node.AddPod(t, "banned")
	w.Settle(t)
	denied := slices.Concat(between(banned.Host, w.web.ClusterIP), between(w.Outside, w.nodePort(w.web)))
	denied.expect(t, lab.Answered)

	addTable(t, w.node.Host, chain("filter forward 0",
		both("$ip saddr { %s, %s } drop", banned.Addresses, w.Outside.Addresses)))
	denied.expect(t, lab.Dropped)
	between(w.pod.Host, w.web.ClusterIP).expect(t, lab.Answered)
}

// An address can pass to a new pod before the API server hears of it. The engine knows, since it wired that pod.
func aStalePodObjectOpensNothing(t *testing.T, w *world) {
	old := w.node.AddPod(t, "old")
	lab.Must(t, w.node.DeleteLink(old.NodeLink))
	isolated := w.node.AddPodWith(t, "isolated", lab.PodOptions{Addresses: old.Addresses, Unlisted: true})
	policy := isolated.Policy(networkingv1.PolicyTypeEgress)
	w.Apply(t, policy)
	t.Cleanup(func() { w.Delete(t, policy) })
	w.Settle(t)
	between(isolated.Host, w.web.ClusterIP).expect(t, lab.Answered)

	addTable(t, w.node.Host, chain("filter forward 0", acceptReplies, "iifname "+isolated.NodeLink+" drop"))
	between(isolated.Host, w.web.ClusterIP).expect(t, lab.Dropped)
}

// A client would also time out if only the replies were lost, so the endpoint counts what arrives.
func sourceRangesKeepEveryPacketFromTheEndpoint(t *testing.T, w *world) {
	for _, node := range w.Nodes {
		pod := node.AddPod(t, "guarded-"+node.Name())
		guarded := w.Service(pod.Name(), pod.Serve(t, serverPort)).WithLoadBalancer()
		guarded.Spec.LoadBalancerSourceRanges = spareNetwork.Strings()
		pod.Nft(t, fmt.Sprintf(`table inet arrivals {
			counter seen {}
			chain input { type filter hook input priority 0; meta l4proto { tcp, udp } th dport %d counter name seen; }
		}`, serverPort))
		w.publish(t, guarded)
		slices.Concat(between(w.node.Host, guarded.LoadBalancerIP), between(w.pod.Host, guarded.LoadBalancerIP),
			between(w.Outside, guarded.LoadBalancerIP)).expect(t, lab.Dropped)
		if counter := pod.Exec(t, "nft", "list counter inet arrivals seen"); !strings.Contains(counter, "packets 0 ") {
			t.Errorf("excluded clients reached the endpoint on %s:\n%s", node.Name(), counter)
		}
		between(w.node.Host, guarded.ClusterIP).expect(t, lab.Answered)
	}
}

// A Service flow is forwarded, so it needs no rule in INPUT.
func aClosedInputChainDelaysNothing(t *testing.T, w *world) {
	for _, verdict := range []string{"drop", "reject"} {
		t.Run(verdict, func(t *testing.T) {
			addTable(t, w.node.Host, chain("filter input 0", acceptReplies, acceptDiscovery, "iif lo accept", verdict))
			w.everyClient(w.web).expectNoDelay(t)
		})
	}
}

// A global policy lets a pod reach the DNS pods and nothing else. Calico applies it in INPUT as well as in FORWARD.
func defaultDenyDelaysNoLookup(t *testing.T, w *world) {
	resolver := w.Node2.AddPod(t, "resolver")
	dns := w.DNSService(serveDNS(t, resolver.Host))
	w.publish(t, dns)
	rules := []string{
		acceptReplies, acceptDiscovery,
		both("$ip daddr %s udp dport 53 accept", resolver.Addresses),
		"iifname " + w.pod.NodeLink + " drop",
	}
	addTable(t, w.node.Host, chain("filter input 0", rules...), chain("filter forward 0", rules...))
	between(w.pod.Host, dns.ClusterIP).only(lab.UDP).check(t, lookUpOnce)
}

// dnsQuery asks for the address of "example.".
const dnsQuery = "\x12\x34\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00" + "\x07example\x00\x00\x01\x00\x01"

// serveDNS answers every question with one address.
func serveDNS(t *testing.T, host *lab.Host) lab.Endpoint {
	const record = "\xc0\x0c\x00\x01\x00\x01\x00\x00\x00\x1e\x00\x04\xc0\x00\x02\x63"
	return handleUDP(t, host, 53, func(request datagram) {
		answer := append(request.payload, record...)
		answer[2], answer[3], answer[7] = 0x81, 0x80, 1 // A response without error, with one record.
		_, _ = request.socket.WriteToUDPAddrPort(answer, request.from)
	})
}

// lookUpOnce never repeats its query, so an answer shows that a resolver would not have had to wait.
func lookUpOnce(p path) error {
	conn, err := p.from.Dial(lab.UDP, p.to, lab.Patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(lab.Patience))
	_, err = conn.Write([]byte(dnsQuery))
	if err != nil {
		return err
	}
	answer := make([]byte, 512)
	_, err = conn.Read(answer)
	if err == nil && answer[7] == 0 {
		return errors.New("the answer holds no record")
	}
	return err
}
