//go:build qemu

package e2e

import (
	"errors"
	"net"
	"testing"
	"time"

	"github.com/miekg/dns"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/sluice-proxy/sluice/test/internal/each"
	"github.com/sluice-proxy/sluice/test/internal/engine"
	"github.com/sluice-proxy/sluice/test/lab"
)

// kube-network-policies queues each new flow of a selected pod for a verdict in user space: DNS just after DNAT, and
// the rest just before masquerading. It needs the queue expression of nftables, which not every kernel has.
func TestKubeNetworkPoliciesJudgesServiceFlows(t *testing.T) {
	f := newFabric(t, lab.Options{APIServer: true})
	stranger, resolver := f.Node1.AddPod(t, "stranger"), f.Node2.AddPod(t, "resolver")
	guarded, forbidden := f.Node2.AddPod(t, "guarded"), f.Node2.AddPod(t, "forbidden")
	guardedServer, forbiddenServer := guarded.Serve(t, 8080), forbidden.Serve(t, 8080)

	// This policy forbids nothing, and makes the engine judge the flows to that pod too.
	open := f.remote.Policy(networkingv1.PolicyTypeIngress)
	open.Spec.Ingress = []networkingv1.NetworkPolicyIngressRule{{}}
	f.Apply(t, open, engine.OnlyFrom(guarded, f.local), engine.OnlyTo(f.local, f.local, f.remote, guarded, resolver))
	for _, node := range f.Nodes {
		engine.StartKubeNetworkPolicies(t, f.API, node)
	}
	eachKind(func(protocol lab.Protocol, family lab.Family) {
		f.local.AwaitOutcome(t, protocol, forbidden.At(family, 8080), lab.Dropped)
		stranger.AwaitOutcome(t, protocol, guarded.At(family, 8080), lab.Dropped)
		f.local.Await(t, protocol, guarded.At(family, 8080), "guarded")
	})
	f.matchesSockets = true // The engine lets root's own flows pass.
	f.expectEveryPathWorks(t)

	for _, lane := range each.Lanes {
		byIngress := f.Service("guarded-"+lane, guardedServer).WithLane(lane)
		byEgress := f.Service("forbidden-"+lane, forbiddenServer).WithLane(lane)
		f.Apply(t, byIngress, byEgress)
		f.Settle(t)
		eachKind(func(protocol lab.Protocol, family lab.Family) {
			f.local.Ask(t, protocol, byIngress.ClusterIP(family))
			expectOutcome(t, stranger.Host, protocol, byIngress.ClusterIP(family), lab.Dropped)
			stranger.Ask(t, protocol, byEgress.ClusterIP(family))
			expectOutcome(t, f.local.Host, protocol, byEgress.ClusterIP(family), lab.Dropped)
		})
	}
	f.expectPolicyToGovernDNS(t, resolver)
}

// expectPolicyToGovernDNS fills the cache for a pod that may reach the resolver, and then forbids that.
func (f *fabric) expectPolicyToGovernDNS(t *testing.T, resolver *lab.Pod) {
	service := f.DNSService(serveOneAddress(t, resolver))
	f.Apply(t, service)
	f.Settle(t)
	lookUp := func(family lab.Family) error {
		conn, err := f.local.DialContext(t.Context(), "udp", service.ClusterIP(family).String())
		lab.Must(t, err)
		defer conn.Close()
		query := new(dns.Msg).SetQuestion("www.example.com.", dns.TypeA)
		_, _, err = (&dns.Client{Timeout: 3 * time.Second}).ExchangeWithConn(query, &dns.Conn{Conn: conn})
		return err
	}
	hits := func() float64 { return f.Node1.Metrics(t).Sum("sluice_dns_cache_hits_total", "by=kernel") }
	for _, family := range lab.Families {
		lab.Eventually(t, "the kernel to answer a query", func() error {
			before := hits()
			if err := lookUp(family); err != nil || hits() > before {
				return err
			}
			return errors.New("the resolver answered")
		})
	}
	f.Apply(t, engine.OnlyTo(f.local, f.remote))
	for _, family := range lab.Families {
		lab.Eventually(t, "the pod to lose DNS", func() error {
			if lookUp(family) == nil {
				return errors.New("it got an answer")
			}
			return nil
		})
	}
}

// serveOneAddress answers every query with the same address.
func serveOneAddress(t *testing.T, pod *lab.Pod) lab.Endpoint {
	answer := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		header := dns.RR_Header{Name: query.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 3600}
		reply.Answer = []dns.RR{&dns.A{Hdr: header, A: net.IPv4(203, 0, 113, 1)}}
		_ = w.WriteMsg(reply)
	})
	for _, family := range lab.Families {
		conn, err := pod.ListenUDP(pod.At(family, 53))
		lab.Must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		go func() { _ = dns.ActivateAndServe(nil, conn, answer) }()
	}
	return pod.Endpoint(53)
}
