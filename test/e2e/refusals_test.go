package e2e

import (
	"net/netip"
	"strings"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestRefusalsComeBeforeAnyHandshake(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	unready := l.Node2.AddPod(t, "unready").Serve(t, 8080)
	empty := l.Service("empty", unready.Endpoint().Unready()).WithLoadBalancer()
	l.Apply(t, empty)
	// A veth leaves checksums unfinished, a tap checks them, and a tun has no Ethernet header.
	clients := []*lab.Host{
		l.Node1.Host, l.Outside, l.Node1.AddPod(t, "routed").Host, l.Node1.AddBridgedPod(t, "bridged").Host,
		l.Node1.AddPodWith(t, "tap", lab.PodOptions{Cable: &lab.Cable{}}).Host,
		l.Node1.AddPodWith(t, "tun", lab.PodOptions{Cable: &lab.Cable{Bare: true}}).Host,
	}
	finisher := l.Node1.AddPod(t, "finisher")
	// The answer to its unfinished checksums is finished in software on the way back.
	lab.Must(t, l.Node1.SetOffloads(finisher.NodeLink, false))
	l.Node1.StartSluice(t)

	eachKind(func(protocol lab.Protocol, family lab.Family) {
		wrongPort := netip.AddrPortFrom(empty.ClusterIP(family).Addr(), 81)
		for _, client := range append(clients, finisher.Host) {
			for _, to := range []netip.AddrPort{empty.ClusterIP(family), empty.NodePort(l.Node1.IP(family)),
				empty.LoadBalancerIP(family), wrongPort} {
				expectOutcome(t, client, protocol, to, lab.Refused)
			}
		}
		expectOutcome(t, l.Node1.Host, protocol, empty.NodePort(lab.Loopback.IP(family)), lab.Refused)
	})
	expectMetric(t, l.Node1, 4*7, "sluice_refused_packets_total", "reason=no-such-port")
	expectMetric(t, l.Node1, 0, "sluice_flows_total")
}

func TestDropsAreCountedAndExplained(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client := l.Node1.AddPod(t, "client")
	remote := l.Node2.AddPod(t, "remote").Serve(t, 8080)
	local := l.Service("local", remote).WithLoadBalancer().WithExternalLocal().WithInternalLocal()
	guarded := l.Service("guarded", remote).WithLoadBalancer()
	guarded.Spec.LoadBalancerSourceRanges = lab.PodNetwork.Strings()
	l.Apply(t, local, guarded, &networkingv1.ServiceCIDR{
		ObjectMeta: metav1.ObjectMeta{Name: "kubernetes"},
		Spec:       networkingv1.ServiceCIDRSpec{CIDRs: lab.ServiceNetwork.Strings()},
	})
	// Only in this mode does kube-proxy drop what is for an unallocated address.
	l.Node1.StartSluice(t, "--proxy-mode=nftables")

	for _, c := range []struct {
		from    *lab.Host
		to      netip.AddrPort
		summary string
	}{
		{client.Host, local.ClusterIP(lab.IPv4), "dropped: internalTrafficPolicy is Local and this node has no endpoint"},
		{
			l.Outside, local.LoadBalancerIP(lab.IPv6),
			"dropped: externalTrafficPolicy is Local and this node has no endpoint",
		},
		{l.Outside, guarded.LoadBalancerIP(lab.IPv4), "dropped: the client is outside loadBalancerSourceRanges"},
		{
			client.Host, lab.ServiceNetwork.Nth(99).At(lab.IPv6, 80),
			"dropped: the address is in a Service range, but no Service has it",
		},
	} {
		expectOutcome(t, c.from, lab.UDP, c.to, lab.Dropped)
		result := l.Node1.CLI(t, "explain", c.to.String(), "--from="+c.from.IP(lab.FamilyOf(c.to.Addr())).String())
		if result.Code != 2 || !strings.HasPrefix(result.Stdout, c.summary+"\n") {
			t.Errorf("explain %s: %s, want %q", c.to, result, c.summary)
		}
		if failed := l.Node1.CLI(t, "flows", "--failed").Stdout; !strings.Contains(failed, c.to.String()) {
			t.Errorf("flows --failed does not list %s:\n%s", c.to, failed)
		}
	}
	expectMetric(t, l.Node1, 4, "sluice_dropped_packets_total")
	client.Ask(t, lab.TCP, guarded.LoadBalancerIP(lab.IPv4))
	client.Ask(t, lab.TCP, local.LoadBalancerIP(lab.IPv6))
}
