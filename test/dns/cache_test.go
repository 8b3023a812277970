package dns

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/test/lab"
)

const www = "www.example.com."

// Without offloads the client's kernel checks the checksums. With them, the query's is unfinished when eBPF edits it.
func TestTheKernelAnswersRepeatedQueries(t *testing.T) {
	t.Parallel()
	for _, noOffloads := range []bool{false, true} {
		t.Run(fmt.Sprint("NoOffloads=", noOffloads), func(t *testing.T) {
			s := newSite(t, lab.Options{NoOffloads: noOffloads})
			bridged, shaped := s.Node1.AddBridgedPod(t, "bridged"), s.Node1.AddPod(t, "shaped")
			// The reply must pass this qdisc, after which the node finishes the checksum and the pod checks it.
			s.Node1.Exec(t, "tc", "qdisc", "add", "dev", shaped.NodeLink, "root", "tbf", "rate", "1gbit", "burst",
				"1mb", "limit", "1mb")
			lab.Must(t, s.Node1.SetOffloads(shaped.NodeLink, false))
			s.start(t)
			for _, pod := range []*lab.Pod{s.pod, bridged, shaped} {
				for _, family := range lab.Families {
					s.checkHits(t, pod, family)
				}
			}
			if answered := s.Node1.Metrics(t).Sum("sluice_dns_upstream_duration_seconds_count"); answered < 6 {
				t.Errorf("the histogram counts %v replies", answered)
			}
		})
	}
}

func (s *site) checkHits(t *testing.T, pod *lab.Pod, family lab.Family) {
	for _, edns := range []bool{false, true} {
		for name, by := range map[string]string{www: "kernel", "large.example.com.": "relay"} {
			first, second := question(name, dns.TypeTXT), question(strings.ToUpper(name), dns.TypeTXT)
			if edns {
				first.SetEdns0(1232, false)
				second.SetEdns0(1232, false)
			}
			s.open(t, pod.Host, family).ask(t, first)
			reply, client := s.awaitHit(t, pod.Host, family, by, second)
			if summary(reply) != "NOERROR "+strings.Repeat(strings.Repeat("x", 250)+" ",
				strings.Count(name, "large"))+pod.IP(family).String() ||
				reply.Answer[0].Header().Name != strings.ToUpper(name) || (reply.IsEdns0() != nil) != edns {
				t.Errorf("%s over %s got from the %s:\n%v", pod.Name(), family, by, reply)
			}
			port := netip.MustParseAddrPort(client.LocalAddr().String()).Port()
			entries := s.Node1.Exec(t, "conntrack", "-L", "-f", strings.ToLower(string(family)), "-p", "udp",
				"-s", pod.IP(family).String(), "--sport", fmt.Sprint(port))
			// An earlier socket may have had the port, but no entry without a reply can be its.
			if strings.Contains(entries, "UNREPLIED") {
				t.Errorf("a hit in the %s left an entry in conntrack: %s", by, entries)
			}
		}
	}
}

func TestANewPodOnAReusedAddressStartsEmpty(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.start(t)
	s.awaitHit(t, s.pod.Host, lab.IPv4, "kernel", question(www, dns.TypeA))
	// The daemon has yet to hear of either pod's fate.
	lab.Must(t, s.Node1.DeleteLink(s.pod.NodeLink))
	heir := s.Node1.AddPodWith(t, "heir", lab.PodOptions{Addresses: s.pod.Addresses, Unlisted: true})
	s.awaitHit(t, heir.Host, lab.IPv4, "kernel", question("other.example.com.", dns.TypeA))
	before := s.timesAsked(www)
	s.expect(t, heir.Host, www, dns.TypeA, "NOERROR 203.0.113.1")
	if s.timesAsked(www) == before {
		t.Error("the new pod was given its predecessor's answer")
	}
}

func TestTheCacheDoesNotGetRoundAPolicy(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.start(t)
	old := s.open(t, s.pod.Host, lab.IPv4)
	old.ask(t, question("old.example.com.", dns.TypeA))
	names := map[string]string{www: "kernel", "large.example.com.": "relay"}
	for name, by := range names {
		s.awaitHit(t, s.pod.Host, lab.IPv4, by, question(name, dns.TypeTXT))
	}
	s.Node1.Nft(t, fmt.Sprintf(`table inet engine { chain forward { type filter hook forward priority 0;
		ct state established accept; iifname %s drop; }; }`, s.pod.NodeLink))
	// The flow that was there before goes on, as it would under kube-proxy, and must not keep the door open for others.
	for began, i := time.Now(), 0; time.Since(began) < 5*time.Second; i++ {
		old.ask(t, question(fmt.Sprintf("old-%d.example.com.", i), dns.TypeA))
		time.Sleep(200 * time.Millisecond)
	}
	for name := range names {
		if reply, err := s.open(t, s.pod.Host, lab.IPv4).try(question(name, dns.TypeTXT), time.Second); err == nil {
			t.Errorf("5 s after the denial, a new socket got\n%v", reply)
		}
	}
	s.Node1.Nft(t, "delete table inet engine")
	s.awaitHit(t, s.pod.Host, lab.IPv4, "kernel", question(www, dns.TypeTXT))
}

func TestAForgedSourceFillsNoCache(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	forger := s.Node1.AddPod(t, "forger")
	lab.Must(t, s.Node1.SetSysctls("net.ipv4.conf.all.rp_filter=0", "net.ipv4.conf."+forger.NodeLink+".rp_filter=0"))
	forger.Exec(t, "ip", "address", "add", s.pod.IPv4.String(), "dev", "lo")
	s.start(t)
	for port := range uint16(3) {
		conn, err := forger.DialFrom(lab.UDP, netip.AddrPortFrom(s.pod.IPv4, 4000+port), s.service.ClusterIP(lab.IPv4),
			lab.Patience)
		lab.Must(t, err)
		if reply, err := (socket{&dns.Conn{Conn: conn.Conn}}).try(question(www, dns.TypeTXT),
			200*time.Millisecond); err == nil {
			t.Fatalf("the forger got\n%v", reply)
		}
		lab.Must(t, conn.Close())
	}
	if entries := s.Node1.Metrics(t).Sum("sluice_dns_cache_entries"); entries > 0 || s.timesAsked(www) == 0 {
		t.Errorf("%v entries after %d queries reached the server", entries, s.timesAsked(www))
	}
}

func TestTheCacheSurvivesATakeoverAndExpiresWithoutADaemon(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.start(t)
	ttl := func() uint32 {
		reply, _ := s.awaitHit(t, s.pod.Host, lab.IPv4, "kernel", question(www, dns.TypeA))
		return reply.Answer[0].Header().Ttl
	}
	first := ttl()
	daemon := s.start(t, "--instance=successor")
	time.Sleep(time.Second)
	// Another name renews the lease, in case the takeover was slow.
	s.expect(t, s.pod.Host, "other.example.com.", dns.TypeA, "NOERROR 203.0.113.1")
	if second := ttl(); second >= first || s.timesAsked(www) != 1 {
		t.Errorf("the TTL went from %d to %d, and the server was asked %d times", first, second, s.timesAsked(www))
	}

	daemon.Kill()
	lab.Eventually(t, "a query to reach the server", func() error {
		s.expect(t, s.pod.Host, www, dns.TypeA, "NOERROR 203.0.113.1")
		if s.timesAsked(www) == 1 {
			return errors.New("the cache answered")
		}
		return nil
	})
}

func TestTheCacheCanBeTurnedOff(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	for i, c := range []struct {
		flags  []string
		cached bool
	}{
		{nil, true},
		{[]string{"--dns-cache=false"}, false},
		{[]string{"--dns-search=off", "--dns-cache"}, true},
		{[]string{"--dns-search=off"}, false},
	} {
		s.start(t, append(c.flags, fmt.Sprint("--instance=", i))...)
		if c.cached {
			s.awaitHit(t, s.pod.Host, lab.IPv4, "kernel", question(www, dns.TypeA))
			continue
		}
		before := s.timesAsked(www)
		for range 2 {
			s.expect(t, s.pod.Host, www, dns.TypeA, "NOERROR 203.0.113.1")
		}
		if asked := s.timesAsked(www) - before; asked < 2 {
			t.Errorf("with %v, %d of 2 queries reached the server", c.flags, asked)
		}
	}
}
