package dns

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

func TestRetryFindsTheFirstNameThatExists(t *testing.T) {
	cases := []struct {
		client netip.Addr
		name   string
		qtype  uint16
		want   string
	}{
		{prodPod, "db.", dns.TypeA, "NOERROR db.prod.svc.cluster.local. 10.96.0.1"},
		{stagePod, "db.", dns.TypeA, "NOERROR db.stage.svc.cluster.local. 10.96.0.2"},
		{stagePod, "db.prod.", dns.TypeA, "NOERROR db.prod.svc.cluster.local. 10.96.0.1"},
		{stagePod, "dB.Prod.SVC.", dns.TypeA, "NOERROR dB.Prod.SVC.cluster.local. 10.96.0.1"},
		{stagePod, "wiki.", dns.TypeA, "NOERROR wiki.corp.example. 192.0.2.1"},
		{stagePod, "mail.", dns.TypeA, "NOERROR mail.own.example. 192.0.2.2"},
		{customPod, "db.", dns.TypeA, "NXDOMAIN"},
		{customPod, "db.prod.", dns.TypeA, "NXDOMAIN"},
		{prodPod, "mail.", dns.TypeA, "NXDOMAIN"},
		{prodPod, "only.", dns.TypeA, "NXDOMAIN"},
		{stranger, "only.", dns.TypeA, "NXDOMAIN"},
		{stranger, "db.", dns.TypeA, "NXDOMAIN"},
		{stranger, "db.prod.", dns.TypeA, "NOERROR db.prod.svc.cluster.local. 10.96.0.1"},
		{prodPod, "db.", dns.TypeAAAA, "NOERROR db.prod.svc.cluster.local."},
		{prodPod, "six.", dns.TypeAAAA, "NOERROR six.prod.svc.cluster.local. fd00:96::6"},
		{prodPod, "six.", dns.TypeA, "NOERROR six.prod.svc.cluster.local."},
		{prodPod, "alias.", dns.TypeA, "NOERROR alias.prod.svc.cluster.local. www.example.com. 192.0.2.3"},
		{
			prodPod, "_pg._tcp.db.", dns.TypeSRV,
			"NOERROR _pg._tcp.db.prod.svc.cluster.local. 0 1 5432 db.prod.svc.cluster.local.",
		},
		{prodPod, "dangling.example.com.", dns.TypeA, "NXDOMAIN gone.example.com."},
	}
	for _, mode := range []contract.DNSMode{contract.DNSRetry, contract.DNSShortcut} {
		w := newWorld(t, testConfig(mode))
		for _, c := range cases {
			w.want(c.client, c.name, c.qtype, c.want)
		}
	}
}

func TestRetryKeepsTheOrderOfSuffixes(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	w.want(stagePod, "nope.", dns.TypeA, "NXDOMAIN")
	w.wantUpstream("A nope.", "A nope.stage.svc.cluster.local.", "A nope.svc.cluster.local.",
		"A nope.cluster.local.", "A nope.corp.example.", "A nope.own.example.")
	want := contract.DNSStats{Queries: 1, Probes: 5, Retries: contract.DNSWalks{Absent: 1}}
	got := w.resolver.Stats()
	want.Latency = contract.DNSLatency{Counts: [15]uint64{2: 6}, Sum: 6 * time.Millisecond}
	if got != want {
		t.Errorf("stats are %+v, want %+v", got, want)
	}
}

func TestDefaultNamespaceIsForStrangersOnly(t *testing.T) {
	config := testConfig(contract.DNSRetry)
	config.DefaultNamespace = "default"
	w := newWorld(t, config)
	w.want(stranger, "only.", dns.TypeA, "NOERROR only.default.svc.cluster.local. 10.96.0.3")
	w.want(prodPod, "only.", dns.TypeA, "NXDOMAIN")
}

func TestSomeNamesAreNotRetried(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	for _, name := range []string{"x.svc.Cluster.Local.", "x.corp.example.", "1.0.0.10.in-addr.arpa."} {
		w.want(prodPod, name, dns.TypeA, "NXDOMAIN")
		w.wantUpstream("A " + name)
	}
	// A suffix counts only from the start of a label.
	w.want(prodPod, `x\004corp.example.`, dns.TypeA, "NXDOMAIN")
	if len(w.upstream) == 1 {
		t.Error("a name that only looks like one under a suffix was not retried")
	}
}

func TestCandidatesThatAreTooLongAreSkipped(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	long := strings.Repeat(strings.Repeat("x", 59)+".", 4)
	w.want(prodPod, long, dns.TypeA, "NXDOMAIN")
	w.wantUpstream("A "+long, "A "+long+"cluster.local.")
}

func TestOnlyNXDOMAINStartsOrContinuesARetry(t *testing.T) {
	for _, rcode := range []int{dns.RcodeServerFailure, dns.RcodeRefused, dns.RcodeSuccess} {
		w := newWorld(t, testConfig(contract.DNSRetry))
		w.fault = func(_ Leg, _ dns.Question, r *response) { failWith(r, rcode) }
		w.want(prodPod, "db.", dns.TypeA, dns.RcodeToString[rcode])
		w.wantUpstream("A db.")
	}
	faults := map[string]func(*response){
		"SERVFAIL": func(r *response) { failWith(r, dns.RcodeServerFailure) },
		"silence":  func(r *response) { r.msg = nil },
		"FORMERR without a question": func(r *response) {
			failWith(r, dns.RcodeFormatError)
			r.msg.Question = nil
		},
	}
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, testConfig(contract.DNSRetry))
			w.fault = func(_ Leg, q dns.Question, r *response) {
				if q.Name == "wiki.svc.cluster.local." {
					fault(r)
				}
			}
			began := w.now
			w.want(prodPod, "wiki.", dns.TypeA, "NXDOMAIN")
			if took := w.now.Sub(began); took > 2100*time.Millisecond || w.resolver.Stats().Retries.Failed != 1 {
				t.Errorf("took %v with %+v", took, w.resolver.Stats())
			}
		})
	}
}

func TestAWalkThatTheClientMadeIsNotRepeated(t *testing.T) {
	for _, client := range []netip.Addr{prodPod, stranger} {
		w := newWorld(t, testConfig(contract.DNSRetry))
		// Three threads look the name up in step, each with a socket for each suffix.
		for _, suffix := range []string{"prod.svc.cluster.local.", "svc.cluster.local.", "cluster.local.",
			"corp.example.", ""} {
			for range 3 {
				w.want(client, "nope."+suffix, dns.TypeA, "NXDOMAIN")
				w.want(client, "nope."+suffix, dns.TypeAAAA, "NXDOMAIN")
			}
		}
		if probes := w.resolver.Stats().Probes; probes != 0 {
			t.Errorf("%v: %d probes", client, probes)
		}
		// Another program in the pod, which has no search list, is served at once.
		w.zone = append(w.zone, manyAddresses(t, "nope.corp.example.", 1)...)
		w.want(client, "nope.", dns.TypeA, "NOERROR nope.corp.example. 10.1.0.0")
	}
}

func TestOnlyOrdinaryLookupsAreRetried(t *testing.T) {
	edits := map[string]func(*dns.Msg){
		"no recursion":      func(m *dns.Msg) { m.RecursionDesired = false },
		"checking disabled": func(m *dns.Msg) { m.CheckingDisabled = true },
		"DNSSEC":            func(m *dns.Msg) { m.SetEdns0(1232, true) },
	}
	for _, qtype := range []uint16{dns.TypeCNAME, dns.TypeTXT, dns.TypeSOA, dns.TypeDS, dns.TypeMX, dns.TypeHTTPS} {
		edits[dns.TypeToString[qtype]] = func(m *dns.Msg) { m.Question[0].Qtype = qtype }
	}
	for kind, edit := range edits {
		for _, name := range []string{"db.", outside} {
			w := newWorld(t, testConfig(contract.DNSShortcut))
			query := w.question(name, dns.TypeA)
			edit(query)
			if got := summary(w.exchange(prodPod, query)); got != "NXDOMAIN" || len(w.upstream) != 1 {
				t.Errorf("%s of %s: got %q after %q", kind, name, got, w.upstream)
			}
		}
	}
}

func TestOtherSuffixesAreForSingleLabelsUnlessAskedFor(t *testing.T) {
	for all, want := range map[bool]string{false: "NXDOMAIN", true: "NOERROR typo.example.corp.example. 10.1.0.0"} {
		config := testConfig(contract.DNSRetry)
		config.AllSuffixes = all
		w := newWorld(t, config)
		w.zone = append(w.zone, manyAddresses(t, "typo.example.corp.example.", 1)...)
		w.want(prodPod, "typo.example.", dns.TypeA, want)
	}
}

func TestASilentSuffixIsLeftOutForAWhile(t *testing.T) {
	for silent, leftOut := range map[string]bool{"mail.corp.example.": true, "mail.svc.cluster.local.": false} {
		w := newWorld(t, testConfig(contract.DNSRetry))
		w.fault = func(_ Leg, q dns.Question, r *response) {
			if q.Name == silent {
				r.msg = nil
			}
		}
		w.want(stagePod, "mail.", dns.TypeA, "NXDOMAIN")
		w.now = w.now.Add(historySpan)
		w.want(stagePod, "mail.", dns.TypeA,
			map[bool]string{true: "NOERROR mail.own.example. 192.0.2.2", false: "NXDOMAIN"}[leftOut])
		w.now, w.upstream = w.now.Add(suffixRest), nil
		w.exchange(stagePod, w.question("mail.", dns.TypeA))
		if !slices.Contains(w.upstream, "A "+silent) {
			t.Errorf("%s was never tried again", silent)
		}
	}
}

func TestAWalkCountsOnlyForItsClientAndForAWhile(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	w.want(prodPod, "db.svc.cluster.local.", dns.TypeA, "NXDOMAIN")
	w.want(prodPod, "db.cluster.local.", dns.TypeA, "NXDOMAIN")
	w.want(stagePod, "db.", dns.TypeA, "NOERROR db.stage.svc.cluster.local. 10.96.0.2")
	w.now = w.now.Add(historySpan)
	w.want(prodPod, "db.", dns.TypeA, "NOERROR db.prod.svc.cluster.local. 10.96.0.1")
}

func TestAReusedAddressStaysInItsOwnNamespace(t *testing.T) {
	for _, mode := range []contract.DNSMode{contract.DNSRetry, contract.DNSShortcut} {
		w := newWorld(t, testConfig(mode))
		// The watch is late: a pod of namespace fresh has the address of one in prod.
		for _, suffix := range []string{"fresh.svc.cluster.local.", "svc.cluster.local.", "cluster.local.",
			"corp.example.", ""} {
			w.want(prodPod, "db."+suffix, dns.TypeA, "NXDOMAIN")
		}
		s := w.open(prodPod)
		w.setPods(map[netip.Addr]model.DNSClient{prodPod: {Namespace: "stage", ClusterSearch: true}})
		s.send(w.question("db.", dns.TypeA))
		w.settle()
		if got := summary(s.onlyReply()); got != "NOERROR db.stage.svc.cluster.local. 10.96.0.2" {
			t.Errorf("an open socket got %q after the watch caught up", got)
		}
	}
}

func TestAAndAAAASettleOnOneName(t *testing.T) {
	const first = "db.prod.svc.cluster.local."
	failOnce := func(skip int) func(Leg, dns.Question, *response) {
		return func(_ Leg, q dns.Question, r *response) {
			if q.Name == first && q.Qtype == dns.TypeA {
				skip--
				if skip == -1 {
					failWith(r, dns.RcodeServerFailure)
				}
			}
		}
	}
	onFirst := func(qtype uint16, fault func(*response)) func(Leg, dns.Question, *response) {
		return func(_ Leg, q dns.Question, r *response) {
			if q.Name == first && q.Qtype == qtype {
				fault(r)
			}
		}
	}
	const address, empty = "NOERROR " + first + " 10.96.0.1", "NOERROR " + first
	cases := []struct {
		name            string
		fault           func(Leg, dns.Question, *response)
		wantA, wantAAAA string
	}{
		{"AAAA is denied", onFirst(dns.TypeAAAA, func(r *response) { failWith(r, dns.RcodeNameError) }), address, empty},
		{
			"AAAA fails", onFirst(dns.TypeAAAA, func(r *response) { failWith(r, dns.RcodeServerFailure) }), address,
			"SERVFAIL",
		},
		{"AAAA is slow", onFirst(dns.TypeAAAA, func(r *response) { r.delay = 4 * time.Second }), address, empty},
		{"AAAA is lost", onFirst(dns.TypeAAAA, func(r *response) { r.msg = nil }), address, "SERVFAIL"},
		{"A is slow", onFirst(dns.TypeA, func(r *response) { r.delay = time.Second }), address, empty},
		{"A fails", onFirst(dns.TypeA, func(r *response) { failWith(r, dns.RcodeServerFailure) }), "NXDOMAIN", "NXDOMAIN"},
		{"the first walk meets a passing fault", failOnce(0), "NXDOMAIN", "NXDOMAIN"},
		{"the second walk meets a passing fault", failOnce(1), address, "SERVFAIL"},
		{"the name itself is denied for AAAA only", func(_ Leg, q dns.Question, r *response) {
			if q.Name == "db." && q.Qtype == dns.TypeA {
				r.msg.Rcode, r.msg.Answer = dns.RcodeSuccess, manyAddresses(t, "db.", 1)
			}
		}, "NOERROR 10.1.0.0", "NXDOMAIN"},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			w := newWorld(t, testConfig(contract.DNSRetry))
			w.fault = c.fault
			a, aaaa := w.open(prodPod), w.open(prodPod)
			a.send(w.question("db.", dns.TypeA))
			aaaa.send(w.question("db.", dns.TypeAAAA))
			w.settle()
			if gotA, gotAAAA := summary(a.onlyReply()), summary(aaaa.onlyReply()); gotA != c.wantA ||
				gotAAAA != c.wantAAAA {
				t.Errorf("got %q and %q, want %q and %q", gotA, gotAAAA, c.wantA, c.wantAAAA)
			}
		})
	}
}

func TestRewrittenRepliesKeepEDNSAndClaimNoAuthority(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	w.fault = func(_ Leg, _ dns.Question, r *response) { r.msg.Authoritative, r.msg.AuthenticatedData = true, true }
	query := withCookie(w.question("Db.", dns.TypeA), "0123456789abcdef")
	reply := w.exchange(prodPod, query)
	if got, want := reply.IsEdns0().String(), query.IsEdns0().String(); got != want {
		t.Errorf("OPT is %q, want %q", got, want)
	}
	if alias := reply.Answer[0].Header(); reply.Authoritative || reply.AuthenticatedData || alias.Name != "Db." ||
		alias.Ttl != negativeTTL {
		t.Errorf("got\n%v", reply)
	}
}

func withCookie(query *dns.Msg, cookie string) *dns.Msg {
	opt := query.SetEdns0(1232, false).IsEdns0()
	opt.Option = append(opt.Option, &dns.EDNS0_COOKIE{Code: dns.EDNS0COOKIE, Cookie: cookie})
	return query
}

func TestRewrittenRepliesFitTheClientsLimit(t *testing.T) {
	for _, limit := range []int{0, 100, 600, 1232} {
		for count := 25; count < 80; count++ {
			w := newWorld(t, testConfig(contract.DNSRetry))
			w.zone = append(w.zone, manyAddresses(t, "big.prod.svc.cluster.local.", count)...)
			query, s := w.question("big.", dns.TypeA), w.open(prodPod)
			if limit > 0 {
				query.SetEdns0(uint16(limit), false)
			}
			s.send(query)
			w.settle()
			reply, size := s.onlyReply(), len(s.received[0])
			whole := len(reply.Answer) == count+1
			if size > max(limit, 512) || reply.Truncated == whole || !whole && size < max(limit, 512)-32 ||
				(reply.IsEdns0() != nil) != (limit > 0) {
				t.Fatalf("limit %d, %d addresses: %d bytes\n%v", limit, count, size, reply)
			}
		}
	}
}

func TestSomeDenialsPassUnchanged(t *testing.T) {
	changes := map[string]func(*dns.Msg){
		"truncated":      func(m *dns.Msg) { m.Truncated = true },
		"extended rcode": func(m *dns.Msg) { m.Rcode = dns.RcodeBadMode },
	}
	for name, change := range changes {
		w := newWorld(t, testConfig(contract.DNSRetry))
		w.fault = func(_ Leg, _ dns.Question, r *response) { change(r.msg) }
		s := w.open(prodPod)
		s.send(w.question("db.", dns.TypeA).SetEdns0(1232, false))
		want := bytes.Clone(w.inFlight[0].bytes)
		w.settle()
		if len(s.sent) != 1 || len(s.received) != 1 || !bytes.Equal(s.received[0], want) {
			t.Errorf("%s: sent %x and received %x, want %x", name, s.sent, s.received, want)
		}
	}
}
