package dns

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// serveForwarding serves a zone on loopback. It leaves other names under .local unanswered, as a CoreDNS does that
// forwards them to a server that is silent.
func serveForwarding(t *testing.T, records zone) netip.AddrPort {
	socket, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = socket.Close() })
	server := dns.Server{PacketConn: socket, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := records.answer(query)
		if reply.Rcode == dns.RcodeSuccess || !strings.HasSuffix(query.Question[0].Name, ".local.") {
			_ = w.WriteMsg(reply)
		}
	})}
	go func() { _ = server.ActivateAndServe() }()
	return netip.MustParseAddrPort(socket.LocalAddr().String())
}

func TestTheDomainIsFoundAlthoughAWrongOneGetsNoAnswer(t *testing.T) {
	reverse := func(domain string) string {
		return "10.0.96.10.in-addr.arpa. 5 PTR kube-dns.kube-system.svc." + domain + ".\n"
	}
	both := func(domain string) string { return reverse(domain) + apiServerName + domain + ". 5 A 10.96.0.1" }
	for name, c := range map[string]struct {
		zone   string
		given  bool
		domain string
		state  contract.DomainState
	}{
		"the default":      {both("cluster.local"), false, "cluster.local", contract.DomainConfirmed},
		"another":          {both("k8s.example"), false, "k8s.example", contract.DomainLearned},
		"a wrong flag":     {both("k8s.example"), true, "cluster.local", contract.DomainAbsent},
		"no reverse names": {"", false, "cluster.local", contract.DomainAbsent},
		"a lost answer":    {reverse("cluster.local"), false, "cluster.local", contract.DomainUnconfirmed},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := nameServer{
				endpoint: serveForwarding(t, parseZone(t, c.zone)), clusterIP: netip.MustParseAddr("10.96.0.10"),
				service: model.ServiceName{Namespace: "kube-system", Name: "kube-dns"},
			}
			got := server.findDomain(t.Context(), contract.DNSConfig{ClusterDomain: "cluster.local", DomainGiven: c.given})
			if got.Name != c.domain || got.State != c.state {
				t.Errorf("got %+v, want %s and %v", got, c.domain, c.state)
			}
		})
	}
}
