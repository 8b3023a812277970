package dns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/test/lab"
)

// site has name servers of the test's own, which count what they are asked and tell each client its own address.
type site struct {
	*lab.Lab
	service *lab.Service
	servers []*lab.Pod
	pod     *lab.Pod

	mu    sync.Mutex
	asked map[string]int
	delay time.Duration
}

func newSite(t *testing.T, options lab.Options) *site {
	s := &site{Lab: lab.New(t, options), asked: map[string]int{}}
	s.pod, s.service = s.Node1.AddPod(t, "client"), s.DNSService()
	for i, node := range s.Nodes {
		pod := node.AddPod(t, fmt.Sprint("dns-", i))
		for _, family := range lab.Families {
			conn, err := pod.ListenUDP(pod.At(family, 53))
			lab.Must(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			go func() { _ = dns.ActivateAndServe(nil, conn, s) }()
		}
		s.servers, s.service.Endpoints = append(s.servers, pod), append(s.service.Endpoints, pod.Endpoint(53))
	}
	s.Apply(t, s.service)
	return s
}

func (s *site) start(t *testing.T, flags ...string) *lab.Sluice {
	daemon := s.Node1.StartSluice(t, append(flags, "--resolv-conf="+s.WriteFile(t, "node.conf", "search corp.test\n"))...)
	// The node may have been ready through this daemon's predecessor.
	daemon.AwaitLog(t, "msg=serving")
	return daemon
}

// ServeDNS has every name under example.com and corp.test, and the API server's.
func (s *site) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	question := query.Question[0]
	name := strings.ToLower(question.Name)
	s.mu.Lock()
	s.asked[name]++
	delay := s.delay
	s.mu.Unlock()
	time.Sleep(delay)

	reply := new(dns.Msg).SetReply(query)
	reply.Extra = query.Extra
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: 300}
	switch {
	case !strings.HasSuffix(name, ".example.com.") && !strings.HasSuffix(name, ".corp.test.") &&
		name != "kubernetes.default.svc.cluster.local.":
		header.Name, header.Rrtype = ".", dns.TypeSOA
		reply.Rcode, reply.Ns = dns.RcodeNameError, []dns.RR{&dns.SOA{Hdr: header, Ns: "ns.", Mbox: "admin.", Minttl: 300}}
	case question.Qtype == dns.TypeTXT:
		client := netip.MustParseAddrPort(w.RemoteAddr().String()).Addr().String()
		reply.Answer = []dns.RR{&dns.TXT{Hdr: header, Txt: []string{client}}}
		if strings.HasPrefix(name, "large.") {
			reply.Answer = []dns.RR{&dns.TXT{Hdr: header, Txt: []string{strings.Repeat("x", 250), client}}}
		}
	default:
		header.Rrtype = dns.TypeA
		reply.Answer = []dns.RR{&dns.A{Hdr: header, A: net.IPv4(203, 0, 113, 1)}}
	}
	_ = w.WriteMsg(reply)
}

func (s *site) timesAsked(name string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.asked[name]
}

// socket is a client's.
type socket struct{ *dns.Conn }

func (s *site) open(t *testing.T, from *lab.Host, family lab.Family) socket {
	conn, err := from.DialContext(context.Background(), "udp", s.service.ClusterIP(family).String())
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return socket{&dns.Conn{Conn: conn, UDPSize: dns.MaxMsgSize}}
}

func (c socket) try(query *dns.Msg, timeout time.Duration) (*dns.Msg, error) {
	reply, _, err := (&dns.Client{Timeout: timeout}).ExchangeWithConn(query, c.Conn)
	return reply, err
}

func (c socket) ask(t *testing.T, query *dns.Msg) *dns.Msg {
	t.Helper()
	reply, err := c.try(query, lab.Patience)
	lab.Must(t, err)
	return reply
}

func question(name string, qtype uint16) *dns.Msg { return new(dns.Msg).SetQuestion(name, qtype) }

// expect asks from a new socket.
func (s *site) expect(t *testing.T, from *lab.Host, name string, qtype uint16, want string) {
	t.Helper()
	if got := summary(s.open(t, from, lab.IPv4).ask(t, question(name, qtype))); got != want {
		t.Errorf("%s asking for %s %s got %q, want %q", from.Name(), dns.Type(qtype), name, got, want)
	}
}

func (s *site) hits(t *testing.T, by string) float64 {
	return s.Node1.Metrics(t).Sum("sluice_dns_cache_hits_total", "by="+by)
}

// awaitHit asks from new sockets until that part of the cache answers. A slow machine may let a lease run out first.
func (s *site) awaitHit(
	t *testing.T, from *lab.Host, family lab.Family, by string, query *dns.Msg,
) (reply *dns.Msg, client socket) {
	t.Helper()
	lab.Eventually(t, "a hit in the "+by, func() error {
		before := s.hits(t, by)
		client = s.open(t, from, family)
		reply = client.ask(t, query)
		if s.hits(t, by) == before {
			return errors.New("another part answered")
		}
		return nil
	})
	return reply, client
}
