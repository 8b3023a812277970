package dns

import (
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

var pairs = flag.Int("pairs", 2000, "how many parallel A and AAAA lookups to make, each on a new socket")

func TestDNS(t *testing.T) {
	c := newCluster(t)
	for _, part := range []struct {
		name string
		test func(*testing.T)
	}{
		{"short names", c.shortNames},
		{"namespaces", c.namespaces},
		{"resolvers agree with and without sluice", c.resolversAgree},
		{"query counts", c.queryCounts},
		{"messages keep their form", c.messagesKeepTheirForm},
		{"parallel queries", c.parallelQueries},
		{"a dead name server", c.deadNameServer},
		{"policy", c.policy},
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
	c.expect(t, shop, "_tcp._tcp.db.", dns.TypeSRV, "NOERROR _tcp._tcp.db.shop.svc.cluster.local. db.shop.svc.cluster.local.")
	c.expect(t, shop, "absent.", dns.TypeA, "NXDOMAIN")
	c.expect(t, shop, "www.example.com.", dns.TypeA, "NOERROR 203.0.113.1")

	want := c.shopDB.ClusterIP(lab.IPv4).Addr().String()
	for resolver := range c.resolvers {
		if got := c.resolve(t, c.shop, resolver, noSearch, "db"); !strings.HasPrefix(got, want+" ") {
			t.Errorf("%s without a search list got %q, want %s first", resolver, got, want)
		}
	}
	if got := shop.Exec(t, "dig", "+short", "@"+c.service.ClusterIP(lab.IPv6).Addr().String(), "db"); !strings.Contains(got, want) {
		t.Errorf("dig got %q", got)
	}
	if status := c.Node1.CLI(t, "status").Stdout; !strings.Contains(status, "kube-system/kube-dns:dns-tcp") || !strings.Contains(status, "cluster.local corp.example") {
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
		"www.example.com", "four.example.com", "six.example.com", "alias.example.com", "absent.example.com", "www.example.com.",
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
		c.restart(t, "--dns-search="+mode)
		c.resolve(t, c.shop, "glibc", shopSearch, "www.example.com")
		if queries := c.metric(t, "sluice_dns_queries_total"); queries != want {
			t.Errorf("with %s an outside name took %v queries, want %v", mode, queries, want)
		}
		probes := c.metric(t, "sluice_dns_probes_total")
		c.resolve(t, c.shop, "glibc", shopSearch, map[string]string{"retry": "absent.example.com", "shortcut": "www.example.com"}[mode])
		if more := c.metric(t, "sluice_dns_probes_total") - probes; more > 0 {
			t.Errorf("with %s sluice added %v queries to an ordinary pod's", mode, more)
		}
	}
}

func (c *cluster) messagesKeepTheirForm(t *testing.T) {
	query := new(dns.Msg).SetQuestion("dB.", dns.TypeA).SetEdns0(1232, true)
	query.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_COOKIE{Code: dns.EDNS0COOKIE, Cookie: "0123456789abcdef"}}
	reply, err := c.exchange(c.shop.Host, "udp", lab.IPv4, query)
	lab.Must(t, err)
	if len(reply.Answer) != 2 || reply.Answer[0].Header().Name != "dB." || reply.IsEdns0() == nil || !strings.Contains(reply.IsEdns0().String(), "0123456789abcdef") {
		t.Errorf("the reply lost the case, EDNS or the cookie:\n%s", reply)
	}

	twice := new(dns.Msg).SetQuestion("db.", dns.TypeA)
	twice.Question = append(twice.Question, twice.Question[0])
	reply, err = c.exchange(c.shop.Host, "udp", lab.IPv4, twice)
	if lab.Must(t, err); reply.Rcode != dns.RcodeFormatError || c.metric(t, "sluice_dns_queries_total", "handling=opaque") != 1 {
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
		if want := service.ClusterIP(lab.Families[reply.Id%2]).Addr().String(); !strings.HasSuffix(summary(reply), " "+want) {
			return fmt.Errorf("%s got %q, want %s", pod.Name(), summary(reply), want)
		}
	}
	return nil
}

// The clients never ask twice, so only sluice can get them an answer.
func (c *cluster) deadNameServer(t *testing.T) {
	c.nameServers[1].Silence(t)
	for range 15 {
		c.expect(t, c.shop.Host, "db.", dns.TypeA, found("db.shop", c.shopDB))
	}
	if won := c.metric(t, "sluice_dns_hedges_won_total"); won == 0 {
		t.Error("no query went to a further endpoint")
	}
}

// test/transparency also enforces the policy.
func (c *cluster) policy(t *testing.T) {
	c.Apply(t, c.nameServers[0].Policy(networkingv1.PolicyTypeIngress))
	c.Settle(t)
	c.expect(t, c.shop.Host, "db.", dns.TypeA, found("db.shop", c.shopDB))
	c.expect(t, c.shop.Host, "www.example.com.", dns.TypeA, "NOERROR 203.0.113.1")
}
