package dns

import (
	"net/netip"
	"testing"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
)

const (
	outside      = "www.example.com.prod.svc.cluster.local."
	outsideFound = "NOERROR www.example.com. 192.0.2.3"
)

func TestShortcutFinishesTheWalk(t *testing.T) {
	w := newWorld(t, withCache(contract.DNSShortcut))
	w.want(prodPod, outside, dns.TypeA, outsideFound)
	w.wantUpstream("A "+outside, "A www.example.com.svc.cluster.local.", "A www.example.com.cluster.local.",
		"A www.example.com.corp.example.", "A www.example.com.")
	w.want(prodPod, outside, dns.TypeAAAA, "NOERROR www.example.com. 2001:db8::3")
	w.wantUpstream("AAAA "+outside, "AAAA www.example.com.")
	w.want(prodPod, "WWW.Example.com.Prod.svc.cluster.local.", dns.TypeA, "NOERROR WWW.Example.com. 192.0.2.3")
	w.wantUpstream()

	w.want(prodPod, outside, dns.TypeSRV, "NXDOMAIN")
	w.want(prodPod, "four.example.com.prod.svc.cluster.local.", dns.TypeAAAA, "NOERROR")
	w.want(stagePod, "mail.stage.svc.cluster.local.", dns.TypeA, "NOERROR mail.own.example. 192.0.2.2")
}

func TestShortcutNeedsTheModeAndThePodsRealList(t *testing.T) {
	config := testConfig(contract.DNSShortcut)
	config.DefaultNamespace = "prod"
	w := newWorld(t, config)
	for _, client := range []netip.Addr{stranger, customPod, stagePod} {
		w.want(client, outside, dns.TypeA, "NXDOMAIN")
		w.wantUpstream("A " + outside)
	}
	w.want(prodPod, outside, dns.TypeCNAME, "NXDOMAIN")
	w.wantUpstream("CNAME " + outside)
	newWorld(t, testConfig(contract.DNSRetry)).want(prodPod, outside, dns.TypeA, "NXDOMAIN")
}

func TestShortcutIgnoresTheMiddleOfAWalk(t *testing.T) {
	w := newWorld(t, withCache(contract.DNSShortcut))
	// The pod looks for wiki.prod, which is missing. Plain wiki exists. The second time, the cache has every reply.
	for range 2 {
		w.want(prodPod, "wiki.prod.prod.svc.cluster.local.", dns.TypeA, "NXDOMAIN")
		w.want(prodPod, "wiki.prod.svc.cluster.local.", dns.TypeA, "NXDOMAIN")
		w.now = w.now.Add(historySpan)
	}
}
