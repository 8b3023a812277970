package dns

import (
	"errors"
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/test/lab"
)

var pairs = flag.Int("pairs", 2000, "how many parallel A and AAAA lookups to make, each on a new socket")

func TestDNS(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	for _, part := range []struct {
		name string
		test func(*testing.T)
	}{
		{"short names", c.shortNames},
		{"namespaces", c.namespaces},
		{"resolvers agree with and without sluice", c.resolversAgree},
		{"answers agree while Services come and go", c.answersAgree},
		{"explain", c.explain},
		{"another cluster domain", c.anotherDomain},
		{"query counts", c.queryCounts},
		{"messages keep their form", c.messagesKeepTheirForm},
		{"parallel queries", c.parallelQueries},
		{"TCP is followed for the cache alone", c.cacheAlone},
		{"a dead name server", c.deadNameServer},
	} {
		t.Run(part.name, func(t *testing.T) {
			c.daemon = nil
			c.restart(t)
			part.test(t)
		})
	}
}

func found(name string, service *lab.Service) string {
	return fmt.Sprintf("NOERROR %s.svc.cluster.local. %s", name, service.ClusterIP(lab.IPv4).Addr())
}

func (c *cluster) shortNames(t *testing.T) {
	shop := c.shop.Host
	c.expect(t, shop, "db.", dns.TypeA, found("db.shop", c.shopDB))
	c.expect(t, shop, "db.bank.", dns.TypeA, found("db.bank", c.bankDB))
	c.expect(t, shop, "wiki.", dns.TypeA, "NOERROR wiki.corp.example. 203.0.113.9")
	c.expect(t, shop, "four.", dns.TypeAAAA, "NOERROR four.shop.svc.cluster.local.")
	c.expect(t, shop, "_tcp._tcp.db.", dns.TypeSRV,
		"NOERROR _tcp._tcp.db.shop.svc.cluster.local. db.shop.svc.cluster.local.")
	c.expect(t, shop, "absent.", dns.TypeA, "NXDOMAIN")
	c.expect(t, shop, "www.example.com.", dns.TypeA, "NOERROR 203.0.113.1")

	want := c.shopDB.ClusterIP(lab.IPv4).Addr().String()
	for resolver := range c.resolvers {
		if got := c.resolve(t, c.shop, resolver, noSearch, "db"); !strings.HasPrefix(got, want+" ") {
			t.Errorf("%s without a search list got %q, want %s first", resolver, got, want)
		}
	}
	if got := shop.Exec(t, "dig", "+short", "@"+c.service.ClusterIP(lab.IPv6).Addr().String(),
		"db"); !strings.Contains(got, want) {
		t.Errorf("dig got %q", got)
	}
	if status := c.Node1.CLI(t, "status").Stdout; !strings.Contains(status, "kube-system/kube-dns:dns-tcp") ||
		!strings.Contains(status, "cluster.local corp.example") {
		t.Errorf("status lacks the port or the suffixes:\n%s", status)
	}
	c.restart(t, "--dns-search=off")
	c.expect(t, shop, "db.", dns.TypeA, "NXDOMAIN")
}

func (c *cluster) namespaces(t *testing.T) {
	stranger := c.Node1.AddPodWith(t, "stranger", lab.PodOptions{Unlisted: true})
	for _, mode := range []string{"retry", "shortcut"} {
		c.restart(t, "--dns-search="+mode)
		c.expect(t, c.shop.Host, "db.", dns.TypeA, found("db.shop", c.shopDB))
		c.expect(t, c.bank.Host, "db.", dns.TypeA, found("db.bank", c.bankDB))
		c.expect(t, c.bank.Host, "four.", dns.TypeA, "NXDOMAIN")
		for _, unknown := range []*lab.Host{stranger.Host, c.Node1.Host} {
			c.expect(t, unknown, "db.", dns.TypeA, "NXDOMAIN")
			c.expect(t, unknown, "db.shop.", dns.TypeA, found("db.shop", c.shopDB))
		}
	}
	c.restart(t, "--dns-default-namespace=bank")
	c.expect(t, c.Node1.Host, "db.", dns.TypeA, found("db.bank", c.bankDB))
}

func (c *cluster) resolversAgree(t *testing.T) {
	names := []string{
		"db", "db.bank", "four", "six", "alias", "headless", "absent", "wiki", "db.shop.svc.cluster.local",
		"www.example.com", "four.example.com", "six.example.com", "alias.example.com", "absent.example.com",
		"www.example.com.",
	}
	unassisted := map[string]string{}
	for _, mode := range []string{"off", "retry", "shortcut"} {
		c.restart(t, "--dns-search="+mode)
		for resolver := range c.resolvers {
			for _, name := range names {
				key, got := resolver+" "+name, c.resolve(t, c.shop, resolver, shopSearch, name)
				if mode == "off" {
					unassisted[key] = got
				}
				if got != unassisted[key] || (got == "absent") != strings.HasPrefix(name, "absent") {
					t.Errorf("%s: %q with %s, and %q unassisted", key, got, mode, unassisted[key])
				}
			}
		}
	}
}

func (c *cluster) queryCounts(t *testing.T) {
	for mode, want := range map[string]float64{"retry": 10, "shortcut": 2} {
		c.restart(t, "--dns-search="+mode, "--dns-cache=false")
		c.resolve(t, c.shop, "glibc", shopSearch, "www.example.com")
		if queries := c.metric(t, "sluice_dns_queries_total"); queries != want {
			t.Errorf("with %s an outside name took %v queries, want %v", mode, queries, want)
		}
	}
	c.restart(t)
	for range 3 {
		c.resolve(t, c.shop, "glibc", shopSearch, "absent.example.com")
	}
	if probes := c.metric(t, "sluice_dns_probes_total"); probes > 0 {
		t.Errorf("sluice added %v queries to an ordinary pod's", probes)
	}
}

func (c *cluster) messagesKeepTheirForm(t *testing.T) {
	query := new(dns.Msg).SetQuestion("dB.", dns.TypeA).SetEdns0(1232, false)
	query.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_COOKIE{Code: dns.EDNS0COOKIE, Cookie: "0123456789abcdef"}}
	reply, err := c.exchange(c.shop.Host, "udp", lab.IPv4, query)
	lab.Must(t, err)
	if len(reply.Answer) != 2 || reply.Answer[0].Header().Name != "dB." || reply.IsEdns0() == nil ||
		!strings.Contains(reply.IsEdns0().String(), "0123456789abcdef") {
		t.Errorf("the reply lost the case, EDNS or the cookie:\n%s", reply)
	}

	twice := new(dns.Msg).SetQuestion("db.", dns.TypeA)
	twice.Question = append(twice.Question, twice.Question[0])
	reply, err = c.exchange(c.shop.Host, "udp", lab.IPv4, twice)
	lab.Must(t, err)
	if reply.Rcode != dns.RcodeFormatError || c.metric(t, "sluice_dns_queries_total", "handling=opaque") != 1 {
		t.Errorf("two questions did not pass through to CoreDNS's own refusal:\n%s", reply)
	}
}

func (c *cluster) parallelQueries(t *testing.T) {
	var group errgroup.Group
	group.SetLimit(50)
	for i := range *pairs {
		pod, service := c.shop, c.shopDB
		if i%4 == 0 {
			pod, service = c.bank, c.bankDB
		}
		group.Go(func() error { return c.askPair(pod, service, lab.Families[i%3%2]) })
	}
	lab.Must(t, group.Wait())
}

// askPair sends both queries before it reads, as glibc does.
func (c *cluster) askPair(pod *lab.Pod, service *lab.Service, over lab.Family) error {
	conn, err := c.dial(pod.Host, "udp", over)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(lab.Patience))
	for id, kind := range []uint16{dns.TypeA, dns.TypeAAAA} {
		query := new(dns.Msg).SetQuestion("db.", kind)
		query.Id = uint16(id)
		if err := conn.WriteMsg(query); err != nil {
			return err
		}
	}
	for range 2 {
		reply, err := conn.ReadMsg()
		if err != nil {
			return err
		}
		if want := service.ClusterIP(lab.Families[reply.Id%2]).Addr().String(); !strings.HasSuffix(summary(reply),
			" "+want) {
			return fmt.Errorf("%s got %q, want %s", pod.Name(), summary(reply), want)
		}
	}
	return nil
}

// The clients never ask twice, so only sluice can get them an answer.
// Only a query that the relay follows can be hedged.
func (c *cluster) cacheAlone(t *testing.T) {
	c.restart(t, "--dns-search=off", "--dns-cache")
	before := c.metric(t, "sluice_dns_queries_total")
	_, err := c.exchange(c.shop.Host, "tcp", lab.IPv4, new(dns.Msg).SetQuestion("www.example.com.", dns.TypeA))
	lab.Must(t, err)
	c.Node1.AwaitMetric(t, before+1, "sluice_dns_queries_total")
}

func (c *cluster) deadNameServer(t *testing.T) {
	c.restart(t, "--dns-cache=false")
	c.nameServers[1].Silence(t)
	for range 15 {
		c.expect(t, c.shop.Host, "db.", dns.TypeA, found("db.shop", c.shopDB))
	}
	if won := c.metric(t, "sluice_dns_hedges_won_total"); won == 0 {
		t.Error("no query went to a further endpoint")
	}
}

func (c *cluster) explain(t *testing.T) {
	from := "--from=" + c.shop.IPv4.String()
	c.expect(t, c.shop.Host, "www.example.com.", dns.TypeA, "NOERROR 203.0.113.1")
	for _, tt := range []struct {
		args []string
		ok   bool
		want []string
	}{
		{
			[]string{"www.example.com", from}, true, []string{
				"for pod shop/shop", "203.0.113.1", "www.example.com.corp.example.", "the cache in the kernel",
			},
		},
		{
			[]string{"db.", from, "--type=AAAA"}, true, []string{
				"resolves as db.shop.svc.cluster.local.", "sluice's retry", "the server 10.244.",
			},
		},
		{[]string{"db"}, false, []string{"no known pod", "NXDOMAIN"}},
		{[]string{"a..b"}, false, []string{`"a..b" is not a DNS name`}},
	} {
		got := c.Node1.CLI(t, append([]string{"explain"}, tt.args...)...)
		for _, want := range tt.want {
			if (got.Code == 0) != tt.ok || !strings.Contains(got.Stdout+got.Stderr, want) {
				t.Errorf("explain %v lacks %q: %s", tt.args, want, got)
			}
		}
	}
}

func (c *cluster) anotherDomain(t *testing.T) {
	usual := c.service.Endpoints
	defer func() {
		c.service.Endpoints = usual
		c.Apply(t, c.service)
	}()
	c.Apply(t, c.service.SetEndpoints(c.startCoreDNS(t, c.Node2.AddPod(t, "other-dns"), "k8s.test")))
	awaitStatus := func(want string) {
		t.Helper()
		lab.Eventually(t, "the status to say "+want, func() error {
			if status := c.Node1.CLI(t, "status").Stdout; !strings.Contains(status, want) {
				return errors.New(status)
			}
			return nil
		})
	}
	c.restart(t)
	awaitStatus("k8s.test (learned)")
	c.expect(t, c.shop.Host, "db.", dns.TypeA,
		"NOERROR db.shop.svc.k8s.test. "+c.shopDB.ClusterIP(lab.IPv4).Addr().String())

	c.restart(t, "--cluster-domain=cluster.local")
	awaitStatus("DNS retries are off")
	c.expect(t, c.shop.Host, "wiki.", dns.TypeA, "NXDOMAIN")
	lab.Eventually(t, "an Event", func() error {
		if events := c.API.Kubectl(t, "get", "events", "--all-namespaces"); !strings.Contains(events,
			"ClusterDomainAbsent") {
			return errors.New(events)
		}
		return nil
	})
}
