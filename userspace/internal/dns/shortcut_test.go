package dns

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
)

const (
	outside      = "www.example.com.prod.svc.cluster.local."
	outsideFound = "NOERROR www.example.com. 192.0.2.3"
)

func TestShortcutFinishesTheWalk(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSShortcut))
	w.want(prodPod, outside, dns.TypeA, outsideFound)
	w.wantUpstream("A "+outside, "A www.example.com.svc.cluster.local.", "A www.example.com.cluster.local.",
		"A www.example.com.corp.example.", "A www.example.com.")
	w.want(prodPod, outside, dns.TypeAAAA, "NOERROR www.example.com. 2001:db8::3")
	w.wantUpstream("AAAA "+outside, "AAAA www.example.com.")
	w.want(prodPod, "WWW.Example.com.Prod.svc.cluster.local.", dns.TypeA, "NOERROR WWW.Example.com. 192.0.2.3")
	w.wantUpstream()

	w.want(prodPod, outside, dns.TypeTXT, `NOERROR www.example.com. "hello"`)
	w.want(prodPod, outside, dns.TypeMX, "NXDOMAIN")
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
	w := newWorld(t, testConfig(contract.DNSShortcut))
	// The pod looks for wiki.prod, which is missing. Plain wiki exists.
	w.want(prodPod, "wiki.prod.prod.svc.cluster.local.", dns.TypeA, "NXDOMAIN")
	w.want(prodPod, "wiki.prod.svc.cluster.local.", dns.TypeA, "NXDOMAIN")
}

func TestNamesOfTheOwnNamespaceAreNeverCached(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSShortcut))
	for range 2 {
		w.want(prodPod, "db.prod.svc.cluster.local.", dns.TypeA, "NOERROR 10.96.0.1")
		w.wantUpstream("A db.prod.svc.cluster.local.")
	}
}

func TestCacheRespectsTTLs(t *testing.T) {
	const four = "four.example.com.prod.svc.cluster.local."
	w := newWorld(t, testConfig(contract.DNSShortcut))
	wantTTL := func(want uint32) {
		t.Helper()
		answer := w.exchange(prodPod, w.question(four, dns.TypeA)).Answer
		if len(answer) != 2 || answer[0].Header().Ttl > want || answer[1].Header().Ttl != want {
			t.Errorf("got %v, want a TTL of %d", answer, want)
		}
	}
	wantTTL(3)
	w.upstream = nil
	w.now = w.now.Add(2 * time.Second)
	wantTTL(1)
	w.wantUpstream()
	w.now = w.now.Add(time.Second)
	wantTTL(3)
	w.wantUpstream("A four.example.com.")

	w.zone = append(w.zone, manyAddresses(t, four, 1)...)
	w.now = w.now.Add((negativeTTL - 3) * time.Second)
	w.want(prodPod, four, dns.TypeA, "NOERROR 10.1.0.0")
}

func TestWhatTheCacheDoesNotKeep(t *testing.T) {
	faults := map[string]func(*response){
		"a denial without a SOA": func(r *response) { r.msg.Ns = nil },
		"a SERVFAIL":             func(r *response) { r.msg.Rcode = dns.RcodeServerFailure },
		"a truncated reply":      func(r *response) { r.msg.Truncated = true },
		"a TTL of zero":          func(r *response) { r.msg.Ns[0].Header().Ttl = 0 },
		"a negative TTL":         func(r *response) { r.msg.Ns[0].Header().Ttl = 1 << 31 },
	}
	for name, fault := range faults {
		w := newWorld(t, testConfig(contract.DNSShortcut))
		w.fault = func(_ Leg, q dns.Question, r *response) {
			if q.Name == "www.example.com.svc.cluster.local." {
				fault(r)
			}
		}
		w.exchange(prodPod, w.question(outside, dns.TypeA))
		w.upstream = nil
		w.exchange(prodPod, w.question(outside, dns.TypeA))
		t.Run(name, func(*testing.T) { w.wantUpstream("A www.example.com.svc.cluster.local.") })
	}
}

func TestCachedRepliesStayWithTheirKindOfAsker(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSShortcut))
	w.want(prodPod, outside, dns.TypeA, outsideFound)
	wantFullWalk := func(kind string, s *socket, query *dns.Msg) {
		t.Helper()
		hits := w.resolver.Stats().CacheHits
		s.send(query)
		w.settle()
		reply := s.onlyReply()
		if summary(reply) != outsideFound || w.resolver.Stats().CacheHits != hits || fmt.Sprint(reply.Extra) != fmt.Sprint(query.Extra) {
			t.Errorf("%s: got %+v and\n%v", kind, w.resolver.Stats(), reply)
		}
	}
	wantFullWalk("another namespace", w.open(stagePod), w.question("www.example.com.stage.svc.cluster.local.", dns.TypeA))
	other := w.open(prodPod)
	other.session.port++
	wantFullWalk("another Service", other, w.question(outside, dns.TypeA))
	wantFullWalk("EDNS", w.open(prodPod), w.question(outside, dns.TypeA).SetEdns0(1232, false))
	wantFullWalk("DNSSEC", w.open(prodPod), w.question(outside, dns.TypeA).SetEdns0(1232, true))
	for range 2 {
		wantFullWalk("a cookie", w.open(prodPod), withCookie(w.question(outside, dns.TypeA), "0123456789abcdef"))
	}
}

func TestCachedAddressesComeInEveryOrder(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSShortcut))
	w.zone = append(w.zone, manyAddresses(t, "pool.example.", 3)...)
	firsts := map[string]bool{}
	for range 200 {
		w.now = w.now.Add(time.Millisecond)
		firsts[w.exchange(prodPod, w.question("pool.example.prod.svc.cluster.local.", dns.TypeA)).Answer[1].String()] = true
	}
	if len(firsts) != 3 {
		t.Errorf("only %v came first", firsts)
	}
}

func TestCacheIsBoundedAndKeepsWhatIsUsed(t *testing.T) {
	var c cache
	now := time.Now()
	entry, popular := &reply{received: now, ttl: 1}, []byte("popular")
	c.put(popular, entry)
	for i := range 3 * maxCacheEntries {
		c.put(fmt.Append(nil, i), entry)
		if c.len() > maxCacheEntries || i%1000 == 0 && c.get(popular, now) == nil {
			t.Fatalf("after %d entries: holds %d, and %v for the popular one", i, c.len(), c.get(popular, now))
		}
	}
}
