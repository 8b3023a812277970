package dns

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

const wikiFound = "NOERROR wiki.corp.test. 203.0.113.1"

// The node searches corp.test, under which every name exists.
func TestRetriesInventNoAnswers(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	custom := s.Node1.AddPodWith(t, "custom", lab.PodOptions{Unlisted: true})
	custom.Object.Spec.DNSPolicy, custom.Object.Spec.DNSConfig = corev1.DNSNone,
		&corev1.PodDNSConfig{Searches: []string{"own.test"}}
	s.Apply(t, custom.Object)
	s.start(t)

	s.expect(t, s.pod.Host, "wiki.", dns.TypeA, wikiFound)
	s.expect(t, custom.Host, "wiki.", dns.TypeA, "NXDOMAIN")
	for _, name := range []string{"typo.example.", "4.3.2.1.dnsbl.example."} {
		s.expect(t, s.pod.Host, name, dns.TypeA, "NXDOMAIN")
	}
	for _, qtype := range []uint16{dns.TypeCNAME, dns.TypeTXT, dns.TypeSOA, dns.TypeDS} {
		s.expect(t, s.pod.Host, "_acme-challenge.", qtype, "NXDOMAIN")
	}
	s.start(t, "--instance=all", "--dns-all-suffixes")
	s.expect(t, s.pod.Host, "typo.example.", dns.TypeA, "NOERROR typo.example.corp.test. 203.0.113.1")
}

func TestSlowServersGetFewHedges(t *testing.T) {
	t.Parallel()
	const queries = 100
	s := newSite(t, lab.Options{})
	s.start(t, "--dns-cache=false")
	s.mu.Lock()
	s.delay = 600 * time.Millisecond
	s.mu.Unlock()
	var asking errgroup.Group
	for range queries {
		client := s.open(t, s.pod.Host, lab.IPv4)
		asking.Go(func() error {
			_, err := client.try(question(www, dns.TypeA), lab.Patience)
			return err
		})
		time.Sleep(20 * time.Millisecond)
	}
	lab.Must(t, asking.Wait())
	if s.timesAsked(www) > queries+queries/10 {
		t.Errorf("%d queries became %d", queries, s.timesAsked(www))
	}
}

func TestALastingSocketReturnsToTheRelay(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	// The node's own datagrams are relayed only on their way to another node.
	s.Apply(t, s.service.SetEndpoints(s.servers[1].Endpoint(53)))
	s.start(t).Kill()
	clients := []socket{s.open(t, s.pod.Host, lab.IPv4), s.open(t, s.pod.Host, lab.IPv6), s.open(t, s.Node1.Host, lab.IPv4)}
	expect := func(want string) {
		t.Helper()
		for i, client := range clients {
			lab.Eventually(t, fmt.Sprintf("socket %d to get %s", i, want), func() error {
				reply, err := client.try(question("wiki.", dns.TypeA), lab.Brief)
				if err == nil && summary(reply) != want {
					err = errors.New(summary(reply))
				}
				return err
			})
		}
	}
	expect("NXDOMAIN")
	s.start(t)
	expect(wikiFound)

	// conntrack remembers a silent flow for much longer than the flow table does.
	lab.Eventually(t, "the flows to expire", func() error {
		if flows := s.Node1.Metrics(t).Sum("sluice_map_entries", "map=flows"); flows > 0 || len(s.Node1.Flows(t)) > 0 {
			return fmt.Errorf("the last sweep found %v", flows)
		}
		return nil
	})
	for _, client := range clients {
		if reply, err := client.try(question("host-1.", dns.TypeA), lab.Patience); err != nil || len(reply.Answer) == 0 {
			t.Errorf("after a silence, the short name gave %v, %v", reply, err)
		}
	}
}

// The pod may reach the name servers and nothing else, and the client never asks twice.
func TestAPodUnderDefaultDenyGetsPastASilentServer(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.Node1.Nft(t, fmt.Sprintf(`table inet engine {
		chain forward { type filter hook forward priority 0; ct state established accept;
			iifname %[1]s ip daddr { %[2]s, %[3]s } udp dport 53 accept; iifname %[1]s drop; oifname %[1]s drop; }
		chain input { type filter hook input priority 0; iifname %[1]s meta l4proto { tcp, udp } drop; }; }`,
		s.pod.NodeLink, s.servers[0].IPv4, s.servers[1].IPv4))
	s.servers[1].Silence(t)
	s.start(t)
	for i := range 20 {
		name := fmt.Sprintf("host-%d.", i)
		s.expect(t, s.pod.Host, name, dns.TypeA, "NOERROR "+name+"corp.test. 203.0.113.1")
	}
	s.awaitHit(t, s.pod.Host, lab.IPv4, "kernel", question(www, dns.TypeA))
}
