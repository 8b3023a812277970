package dns

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/dnscache"
	"github.com/sluice-proxy/sluice/internal/model"
)

const (
	www = "www.example.com."
	// autopathed is the first step of a pod's search, which CoreDNS's autopath answers with a CNAME to the last.
	autopathed = "four.example.com.prod.svc.cluster.local."
)

func withCache(mode contract.DNSMode) contract.DNSConfig {
	config := testConfig(mode)
	config.Cache = true
	return config
}

func newCachingWorld(t *testing.T) *world { return newWorld(t, withCache(contract.DNSRetry)) }

// source asks from a new socket, and says who answered.
func (w *world) source(client netip.Addr, query *dns.Msg) contract.NameSource {
	w.t.Helper()
	hits, asked := w.kernel.hits, len(w.upstream)
	w.exchange(client, query)
	switch {
	case len(w.upstream) > asked:
		return contract.FromServer
	case w.kernel.hits > hits:
		return contract.FromKernelCache
	}
	return contract.FromRelayCache
}

const byServer, byKernel, byRelay = contract.FromServer, contract.FromKernelCache, contract.FromRelayCache

func (w *world) wantSources(client netip.Addr, name string, qtype uint16, want ...contract.NameSource) {
	w.t.Helper()
	var got []contract.NameSource
	for range want {
		got = append(got, w.source(client, w.question(name, qtype)))
	}
	if !slices.Equal(got, want) {
		w.t.Errorf("%v asks %s %s: answered by %v, want %v", client, dns.Type(qtype), name, got, want)
	}
}

// wait moves the clock, and keeps the pod's lease alive with a name that is never cached.
func (w *world) wait(d time.Duration) {
	w.now = w.now.Add(d)
	w.loop.Tidy(w.now)
	w.exchange(prodPod, w.question("1.0.0.10.in-addr.arpa.", dns.TypePTR))
}

func TestWhoAnswersANameTheSecondTime(t *testing.T) {
	for _, c := range []struct {
		name  string
		qtype uint16
		want  contract.NameSource
	}{
		{www, dns.TypeA, byKernel},
		{www, dns.TypeMX, byKernel},
		{common, dns.TypeA, byKernel},
		{common, dns.TypeAAAA, byKernel},
		{"_pg._tcp." + common, dns.TypeSRV, byKernel},
		{outside, dns.TypeA, byKernel},
		{"www.example.com.cluster.local.", dns.TypeA, byKernel},
		{common + "corp.example.", dns.TypeA, byKernel},
		{"alias.prod.svc.cluster.local.", dns.TypeA, byKernel},
		{"absent.example.com.", dns.TypeTXT, byKernel},
		// A retry has to see these denials.
		{"db.", dns.TypeA, byRelay},
		{"absent.example.com.", dns.TypeA, byRelay},
		// sluice does not watch what these depend on.
		{"six.prod.svc.cluster.local.", dns.TypeAAAA, byServer},
		{"web-0.six.prod.svc.cluster.local.", dns.TypeA, byServer},
		{"10-244-0-9." + common, dns.TypeA, byServer},
		{"prod.svc.cluster.local.", dns.TypeA, byServer},
		{"any.prod.svc.cluster.local.", dns.TypeA, byServer},
		{"10-0-0-1.prod.pod.cluster.local.", dns.TypeA, byServer},
		{"1.0.96.10.in-addr.arpa.", dns.TypePTR, byServer},
		{"to-headless.example.com.", dns.TypeAAAA, byServer},
		{autopathed, dns.TypeA, byServer},
		// The server disagrees with sluice: one of the two has yet to hear of a change.
		{"only.default.svc.cluster.local.", dns.TypeA, byServer},
		{"db.stage.svc.cluster.local.", dns.TypeA, byServer},
		{"new.prod.svc.cluster.local.", dns.TypeA, byServer},
		{"new.prod.svc.second.domain.", dns.TypeTXT, byServer},
	} {
		w := newCachingWorld(t)
		w.zone = append(w.zone, parseZone(t, "to-headless.example.com. 20 CNAME six.prod.svc.cluster.local.\n"+
			autopathed+" 20 CNAME four.example.com.")...)
		w.resolver.Apply([]*model.Service{
			{Name: model.ServiceName{Namespace: "prod", Name: "six"}, Headless: true},
			{Name: model.ServiceName{Namespace: "prod", Name: "alias"}, ExternalName: "www.example.com"},
			clusterIPService("stage", "db", "10.96.0.99"), clusterIPService("prod", "new", "10.96.0.98"),
		})
		w.wantSources(prodPod, c.name, c.qtype, byServer, c.want)
	}
}

func TestSomeRepliesAreNeverKept(t *testing.T) {
	for name, fault := range map[string]func(*dns.Msg){
		"a denial without a SOA": func(m *dns.Msg) { m.Answer = nil },
		"a SERVFAIL":             func(m *dns.Msg) { m.Rcode = dns.RcodeServerFailure },
		"a refusal":              func(m *dns.Msg) { m.Rcode = dns.RcodeRefused },
		"a truncated reply":      func(m *dns.Msg) { m.Truncated = true },
		"a TTL of zero":          func(m *dns.Msg) { m.Answer[0].Header().Ttl = 0 },
		"a negative TTL":         func(m *dns.Msg) { m.Answer[0].Header().Ttl = 1 << 31 },
		"a server's cookie":      func(m *dns.Msg) { withCookie(m, "0123456789abcdef0123456789abcdef") },
	} {
		t.Run(name, func(t *testing.T) {
			w := newCachingWorld(t)
			w.fault = func(_ Leg, _ dns.Question, r *response) { fault(r.msg) }
			w.wantSources(prodPod, www, dns.TypeA, byServer, byServer)
		})
	}
}

func TestAnAnswerLivesForItsTTLWithinBounds(t *testing.T) {
	for _, c := range []struct {
		name    string
		qtype   uint16
		seconds time.Duration
	}{{"four.example.com.", dns.TypeA, 3}, {www, dns.TypeA, 30}, {www, dns.TypeMX, 5}, {outside, dns.TypeA, 5}} {
		w := newCachingWorld(t)
		w.fault = func(_ Leg, _ dns.Question, r *response) {
			for _, record := range r.msg.Ns {
				record.(*dns.SOA).Minttl = 30
			}
		}
		ttl := func() uint32 {
			reply := w.exchange(prodPod, w.question(c.name, c.qtype))
			return slices.Concat(reply.Answer, reply.Ns)[0].Header().Ttl
		}
		first := ttl()
		w.wait(c.seconds*time.Second - 100*time.Millisecond)
		w.wantSources(prodPod, c.name, c.qtype, byKernel)
		if last := ttl(); last != first-uint32(c.seconds-1) {
			t.Errorf("%s: the TTL went from %d to %d", c.name, first, last)
		}
		w.wait(100 * time.Millisecond)
		w.wantSources(prodPod, c.name, c.qtype, byServer)
		w.now = w.now.Add(2 * askerMemory)
		w.loop.Tidy(w.now)
		if len(w.kernel.answers)+len(w.kernel.leases)+w.resolver.Stats().CacheEntries > 0 {
			t.Errorf("%s: the kernel still has %v and %v", c.name, w.kernel.answers, w.kernel.leases)
		}
	}
}

func TestAnswersStayWithTheirPodAndKindOfQuery(t *testing.T) {
	w := newCachingWorld(t)
	w.wantSources(prodPod, www, dns.TypeA, byServer, byKernel)
	w.wantSources(stagePod, www, dns.TypeA, byServer, byKernel)
	w.wantSources(stranger, www, dns.TypeA, byServer, byServer)
	for _, dnssec := range []bool{false, true} {
		if got := w.source(prodPod, w.question(www, dns.TypeA).SetEdns0(1232, dnssec)); got != byServer {
			t.Errorf("a query with EDNS was answered by %s", got)
		}
	}
	w.exchange(prodPod, withCookie(w.question(www, dns.TypeA), "0123456789abcdef"))
	query, hits := withCookie(w.question("wWw.example.COM.", dns.TypeA), "fedcba9876543210"), w.kernel.hits
	reply := w.exchange(prodPod, query)
	if w.kernel.hits == hits || fmt.Sprint(reply.Extra) != fmt.Sprint(query.Extra) ||
		reply.Answer[0].Header().Name != "wWw.example.COM." {
		t.Errorf("another cookie and letter case got\n%v", reply)
	}

	pods := testPods()
	pods[prodPod] = model.DNSClient{Namespace: "prod", UID: "the next one", ClusterSearch: true}
	w.setPods(pods)
	w.wantSources(prodPod, common, dns.TypeA, byServer)
	w.wantSources(prodPod, www, dns.TypeA, byServer, byKernel)
	w.wantSources(stagePod, www, dns.TypeA, byKernel)
}

func TestAChangedServiceIsFreshAtOnce(t *testing.T) {
	const name = "new.prod.svc.cluster.local."
	w := newCachingWorld(t)
	base := w.zone
	w.wantSources(prodPod, common, dns.TypeA, byServer)
	for _, ip := range []string{"", "10.96.0.7", "10.96.0.8", ""} {
		service, want := &model.Service{Name: model.ServiceName{Namespace: "prod", Name: "new"}}, "NXDOMAIN"
		if ip != "" {
			service, want = clusterIPService("prod", "new", ip), "NOERROR "+ip
		}
		// The server hears of the change after sluice, and is asked in between.
		w.resolver.Apply([]*model.Service{service})
		w.wantSources(prodPod, name, dns.TypeA, byServer)
		w.zone = base
		if ip != "" {
			w.zone = slices.Concat(base, parseZone(t, name+" 30 A "+ip))
		}
		w.want(prodPod, name, dns.TypeA, want)
		w.wantSources(prodPod, name, dns.TypeA, byKernel)
	}
	w.wantSources(prodPod, common, dns.TypeA, byKernel)
}

func TestNoServiceIsCachedWhileChangesMayBeMissed(t *testing.T) {
	w := newCachingWorld(t)
	w.wantSources(prodPod, common, dns.TypeA, byServer, byKernel)
	w.wantSources(prodPod, www, dns.TypeA, byServer, byKernel)
	if err := w.resolver.SetNode(&model.Node{DNSClients: testPods(), ServicesStale: true}); err != nil {
		t.Fatal(err)
	}
	w.wantSources(prodPod, common, dns.TypeA, byServer, byServer)
	w.wantSources(prodPod, www, dns.TypeA, byKernel)
}

func TestOnlyAReplyOnANewFlowLetsOtherFlowsUseTheCache(t *testing.T) {
	w := newCachingWorld(t)
	old := w.open(prodPod)
	askOld := func(name string, qtype uint16) (forwarded bool) {
		sent := len(old.sent)
		old.send(w.question(name, qtype))
		w.settle()
		return len(old.sent) > sent
	}
	askOld(www, dns.TypeA)
	w.now = w.now.Add(dnscache.LeaseTime)
	if !askOld(www, dns.TypeA) || askOld(www, dns.TypeA) {
		t.Error("the old flow should ask the server once more, and then use the cache again")
	}
	w.wantSources(prodPod, www, dns.TypeA, byServer, byKernel)
}

func TestRecordsRotateOnlyIfTheServersDo(t *testing.T) {
	const pool, tries = "pool.example.", 200
	for _, size := range []int{2, 3, 30} {
		for _, rotates := range []bool{false, true} {
			w := newCachingWorld(t)
			w.zone = append(w.zone, manyAddresses(t, pool, size)...)
			w.fault = func(_ Leg, _ dns.Question, r *response) {
				if rotates && len(w.upstream)%2 == 0 {
					slices.Reverse(r.msg.Answer)
				}
			}
			firsts := map[string]bool{}
			for range tries {
				answer := w.exchange(prodPod, w.question(pool, dns.TypeA).SetEdns0(1232, false)).Answer
				firsts[dataOf(answer[0])] = true
				if len(dns.Dedup(answer, nil)) != size {
					t.Fatalf("%d addresses became %v", size, answer)
				}
			}
			if len(w.upstream) > 9 || rotates && len(firsts) < min(size, 10) || !rotates && len(firsts) != 1 {
				t.Errorf("%d addresses, rotated %t: %d came first, after %d queries", size, rotates, len(firsts),
					len(w.upstream))
			}
		}
	}
}

func TestOtherRecordsThatRotateAreNotCached(t *testing.T) {
	w := newCachingWorld(t)
	w.zone = append(w.zone, parseZone(t, "mx.example. 20 MX 1 a.example.\nmx.example. 20 MX 1 b.example.")...)
	w.fault = func(_ Leg, _ dns.Question, r *response) {
		if len(w.upstream)%2 == 0 {
			slices.Reverse(r.msg.Answer)
		}
	}
	w.wantSources(prodPod, "mx.example.", dns.TypeMX, slices.Repeat([]contract.NameSource{byServer}, 20)...)
}

func TestNoPodPushesOutAnother(t *testing.T) {
	w, random := newCachingWorld(t), rand.New(rand.NewPCG(1, 2))
	w.zone, w.fault = w.zone[:0], func(_ Leg, _ dns.Question, r *response) { r.delay = 0 }
	w.wantSources(prodPod, www, dns.TypeTXT, byServer)
	var flooder netip.Addr
	for i := range byte(9) {
		flooder = netip.AddrFrom4([4]byte{10, 244, 9, i})
		for range maxAnswersOfPod + 10 {
			w.exchange(flooder, w.question(fmt.Sprintf("%x.example.", random.Uint64()), dns.TypeTXT))
		}
	}
	if entries := w.resolver.Stats().CacheEntries; entries != dnscache.MostAnswers/2+assuredAnswersOfPod ||
		entries != len(w.kernel.answers) {
		t.Errorf("Go has %d answers, and the kernel %d", entries, len(w.kernel.answers))
	}
	w.wantSources(prodPod, www, dns.TypeTXT, byKernel)
	w.wantSources(stagePod, www, dns.TypeTXT, byServer, byKernel)
	// A pod that has no room left makes some for a name that it repeats.
	w.wantSources(flooder, www, dns.TypeTXT, byServer, byServer, byKernel)
}

func TestASuccessorKeepsWhatStillHolds(t *testing.T) {
	const stageDB = "db.stage.svc.cluster.local."
	w := newCachingWorld(t)
	for _, name := range []string{www, common, stageDB} {
		w.wantSources(prodPod, name, dns.TypeA, byServer)
	}
	w.start(withCache(contract.DNSRetry), clusterIPService("prod", "db", "10.96.0.1"))
	w.wantSources(prodPod, www, dns.TypeA, byKernel)
	w.wantSources(prodPod, common, dns.TypeA, byKernel)
	w.wantSources(prodPod, stageDB, dns.TypeA, byServer)
	w.resolver.Apply([]*model.Service{clusterIPService("prod", "db", "10.96.0.9")})
	w.wantSources(prodPod, common, dns.TypeA, byServer)

	w.start(testConfig(contract.DNSRetry))
	if len(w.kernel.answers)+len(w.kernel.leases) > 0 {
		t.Errorf("with the cache off, the kernel still has %v and %v", w.kernel.answers, w.kernel.leases)
	}
}

func TestKernelHitsDoNotHideAPodsOwnWalk(t *testing.T) {
	w := newCachingWorld(t)
	// The watch is late: a pod of namespace fresh has the address of one in prod, which has a Service db.
	for range 3 {
		for _, suffix := range []string{"fresh.svc.cluster.local.", "svc.cluster.local.", "cluster.local.", ""} {
			w.want(prodPod, "db."+suffix, dns.TypeA, "NXDOMAIN")
		}
	}
	if probes := w.resolver.Stats().Probes; probes != 0 || w.kernel.hits == 0 {
		t.Errorf("%d probes, and %d hits in the kernel", probes, w.kernel.hits)
	}
	// Another program in the pod has no search list.
	w.want(prodPod, "db.", dns.TypeA, "NOERROR db.prod.svc.cluster.local. 10.96.0.1")
}

func TestTheRelaysOwnWalkIsNotTakenForThePods(t *testing.T) {
	config := withCache(contract.DNSRetry)
	config.AllSuffixes = true
	w := newWorld(t, config)
	for _, name := range []string{"lone.", "two.labels."} {
		w.zone = append(w.zone, manyAddresses(t, name+"corp.example.", 1)...)
		for range 3 {
			w.want(prodPod, name, dns.TypeA, "NOERROR "+name+"corp.example. 10.1.0.0")
		}
	}
}

func TestAShortNameResolvesAsSoonAsItsServiceIsMade(t *testing.T) {
	const full = "web-0.new.prod.svc.cluster.local."
	w := newCachingWorld(t)
	w.want(prodPod, "web-0.new.", dns.TypeA, "NXDOMAIN")
	w.zone = append(w.zone, manyAddresses(t, full, 1)...)
	w.resolver.Apply([]*model.Service{{Name: model.ServiceName{Namespace: "prod", Name: "new"}, Headless: true}})
	w.want(prodPod, "web-0.new.", dns.TypeA, "NOERROR "+full+" 10.1.0.0")
}

func TestServicesAreNotCachedWhileTheyAreDistrusted(t *testing.T) {
	w := newCachingWorld(t)
	w.wantSources(prodPod, common, dns.TypeA, byServer, byKernel)
	w.wantSources(prodPod, www, dns.TypeA, byServer, byKernel)
	w.resolver.DistrustServices()
	w.wantSources(prodPod, common, dns.TypeA, byServer, byServer)
	w.wantSources(prodPod, www, dns.TypeA, byKernel)
	w.setPods(testPods())
	w.wantSources(prodPod, common, dns.TypeA, byServer, byKernel)
}
