package dns

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
)

const (
	common      = "db.prod.svc.cluster.local."
	commonFound = "NOERROR 10.96.0.1"
)

func TestCommonQueriesPassByteForByte(t *testing.T) {
	for _, name := range []string{common, "nope.cluster.local.", "nope."} {
		w := newWorld(t, testConfig(contract.DNSShortcut))
		s, query := w.open(prodPod), withCookie(w.question(name, dns.TypeA), "0123456789abcdef")
		s.send(query)
		reply := bytes.Clone(w.inFlight[0].bytes)
		w.settle()
		if !bytes.Equal(s.sent[0], pack(t, query)) || len(s.received) != 1 || !bytes.Equal(s.received[0], reply) {
			t.Errorf("%s: sent %x and received %x", name, s.sent, s.received)
		}
	}
}

func TestOpaqueMessagesPassUnchanged(t *testing.T) {
	edit := func(change func(*dns.Msg)) []byte {
		query := new(dns.Msg).SetQuestion("db.", dns.TypeA)
		change(query)
		return pack(t, query)
	}
	plain := edit(func(*dns.Msg) {})
	messages := map[string][]byte{
		"empty":         {},
		"one byte":      {1},
		"cut short":     plain[:len(plain)-1],
		"trailing byte": append(bytes.Clone(plain), 0),
		"pointer":       slices.Concat(plain[:headerSize], []byte{0xc0, headerSize, 0, 1, 0, 1}),
		"two questions": edit(func(m *dns.Msg) { m.Question = append(m.Question, m.Question[0]) }),
		"TSIG":          edit(func(m *dns.Msg) { m.SetTsig("key.", dns.HmacSHA256, 300, 1) }),
		"EDNS and TSIG": edit(func(m *dns.Msg) { m.SetEdns0(1232, false).SetTsig("key.", dns.HmacSHA256, 300, 1) }),
		"update":        edit(func(m *dns.Msg) { m.Opcode = dns.OpcodeUpdate }),
		"transfer":      edit(func(m *dns.Msg) { m.Question[0].Qtype = dns.TypeAXFR }),
		"chaos":         edit(func(m *dns.Msg) { m.Question[0].Qclass = dns.ClassCHAOS }),
		"response":      edit(func(m *dns.Msg) { m.Response = true }),
	}
	denial := edit(func(m *dns.Msg) { m.Response, m.Rcode = true, dns.RcodeNameError })
	for name, msg := range messages {
		w := newWorld(t, testConfig(contract.DNSShortcut))
		w.endpoints, w.fault = 2, func(_ Leg, _ dns.Question, r *response) { r.msg = nil }
		s := w.open(prodPod)
		s.session.Query(msg, w.now)
		w.settle()
		s.session.Reply(0, denial, w.now)
		s.session.Reply(0, msg, w.now)
		if !slices.EqualFunc(s.sent, [][]byte{msg}, bytes.Equal) ||
			!slices.EqualFunc(s.received, [][]byte{denial, msg}, bytes.Equal) {
			t.Errorf("%s: sent %x and received %x", name, s.sent, s.received)
		}
		if got := w.resolver.Stats(); got != (contract.DNSStats{Opaque: 1}) {
			t.Errorf("%s: stats are %+v", name, got)
		}
	}
}

func TestParallelQueriesOnOneSocketNeverMix(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	w.fault = func(_ Leg, _ dns.Question, r *response) {
		r.delay = time.Duration(len(w.upstream)*7%50) * time.Millisecond
	}
	s, want := w.open(prodPod), map[string]string{}
	for i := range 50 {
		name := fmt.Sprintf("s%d.", i)
		w.zone = append(w.zone, parseZone(t, fmt.Sprintf("%scorp.example. 5 A 10.0.0.%d", name, i))...)
		want[name] = fmt.Sprintf("NOERROR %scorp.example. 10.0.0.%d", name, i)
		query := w.question(name, dns.TypeA)
		query.Id = 7
		s.send(query)
	}
	w.settle()
	for _, packed := range s.received {
		reply := unpack(t, packed)
		if name := reply.Question[0].Name; reply.Id != 7 || summary(reply) != want[name] {
			t.Errorf("%s: got\n%v", name, reply)
		}
		delete(want, reply.Question[0].Name)
	}
	if len(want) > 0 {
		t.Errorf("no reply for %v", want)
	}
}

func TestRepliesMustMatchSourceAndQuestion(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	s, query := w.open(prodPod), w.question(common, dns.TypeA)
	s.send(query)
	otherName, otherType := query.Copy(), query.Copy()
	otherName.Question[0].Name, otherType.Question[0].Qtype = "other.", dns.TypeMX
	for leg, queries := range [][]*dns.Msg{{otherName, otherType}, {query}} {
		for _, to := range queries {
			s.session.Reply(Leg(leg), pack(t, new(dns.Msg).SetRcode(to, dns.RcodeNameError)), w.now)
		}
	}
	w.settle()
	if got := summary(s.onlyReply()); got != commonFound {
		t.Errorf("got %q", got)
	}
}

func TestHedging(t *testing.T) {
	const quick, never = time.Millisecond, -1
	type endpoint struct {
		delay time.Duration
		fails bool
	}
	cases := []struct {
		name      string
		endpoints []endpoint
		want      string
		within    time.Duration
		sent      int
		outrun    []Leg
	}{
		{"all is well", []endpoint{{delay: quick}, {delay: quick}}, commonFound, quick, 1, nil},
		{"one is dead", []endpoint{{delay: never}, {delay: quick}}, commonFound, 300 * time.Millisecond, 2, []Leg{0}},
		{
			"two are dead", []endpoint{{delay: never}, {delay: never}, {delay: quick}}, commonFound,
			600 * time.Millisecond, 3, []Leg{0},
		},
		{
			"both are slow", []endpoint{{delay: 4 * time.Second}, {delay: 4 * time.Second}}, commonFound,
			4 * time.Second, 2, nil,
		},
		{"the only one is slow", []endpoint{{delay: 12 * time.Second}}, commonFound, 12 * time.Second, 1, nil},
		{
			"the first is slow", []endpoint{{delay: time.Second}, {delay: quick}}, commonFound, 300 * time.Millisecond,
			2, []Leg{0},
		},
		{"one is slow and one fails", []endpoint{{delay: time.Second}, {quick, true}}, commonFound, time.Second, 2, nil},
		{"one is dead and one fails", []endpoint{{delay: never}, {quick, true}}, "SERVFAIL", 2 * time.Second, 2, nil},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			w := newWorld(t, testConfig(contract.DNSRetry))
			w.endpoints = len(c.endpoints)
			w.fault = func(leg Leg, _ dns.Question, r *response) {
				r.delay = c.endpoints[leg].delay
				switch {
				case r.delay == never:
					r.msg = nil
				case c.endpoints[leg].fails:
					failWith(r, dns.RcodeServerFailure)
				}
			}
			s, began := w.open(prodPod), w.now
			s.send(w.question(common, dns.TypeA))
			w.settle()
			got, took := summary(s.onlyReply()), s.receivedAt.Sub(began)
			if got != c.want || took > c.within || len(s.sent) != c.sent || !slices.Equal(s.outrun, c.outrun) {
				t.Errorf("got %q after %v and %d queries, with legs %v outrun", got, took, len(s.sent), s.outrun)
			}
		})
	}
}

func TestEndpointsThatAreAllSlowGetATenthMoreQueriesAtMost(t *testing.T) {
	const queries = 200
	for _, gap := range []time.Duration{time.Millisecond, 130 * time.Millisecond, 700 * time.Millisecond} {
		w := newWorld(t, testConfig(contract.DNSRetry))
		w.endpoints, w.fault = 3, func(_ Leg, _ dns.Question, r *response) { r.delay = 600 * time.Millisecond }
		w.askEvery(gap, queries)
		if hedges := w.resolver.Stats().Hedges; hedges == 0 || hedges > queries/10 {
			t.Errorf("with a query every %v, %d of %d were hedged", gap, hedges, queries)
		}
	}
}

func TestHedgesGetPastASilentEndpointAtAnyRate(t *testing.T) {
	for _, gap := range []time.Duration{time.Millisecond, 130 * time.Millisecond, 700 * time.Millisecond} {
		w := newWorld(t, testConfig(contract.DNSRetry))
		w.endpoints, w.fault = 2, func(leg Leg, _ dns.Question, r *response) {
			if leg == 0 {
				r.msg = nil
			}
		}
		if slowest := w.askEvery(gap, 200); slowest > 2*hedgeDelay+time.Millisecond {
			t.Errorf("with a query every %v, one took %v", gap, slowest)
		}
	}
}

// askEvery sends each query from a new socket, and returns how long the slowest took.
func (w *world) askEvery(gap time.Duration, count int) (slowest time.Duration) {
	sent := map[*socket]time.Time{}
	for range count {
		s := w.open(prodPod)
		sent[s] = w.now
		s.send(w.question(common, dns.TypeA))
		// A reply that belongs to no query carries the clock forward.
		next := w.now.Add(gap)
		w.inFlight = append(w.inFlight, packet{at: next, to: w.open(stranger)})
		w.runWhile(func() bool { return w.now.Before(next) })
	}
	w.settle()
	for s, at := range sent {
		s.onlyReply()
		slowest = max(slowest, s.receivedAt.Sub(at))
	}
	return slowest
}

func TestAWalkStaysWithTheEndpointThatAnswers(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	w.endpoints = 2
	// The late NXDOMAIN of the first endpoint arrives in the middle of the walk.
	w.fault = func(leg Leg, _ dns.Question, r *response) {
		if leg == 0 {
			r.delay = hedgeDelay + 2*time.Millisecond
		}
	}
	w.want(prodPod, "wiki.", dns.TypeA, "NOERROR wiki.corp.example. 192.0.2.1")
	if stats := w.resolver.Stats(); stats.Hedges != 1 || stats.HedgesWon != 1 {
		t.Errorf("stats are %+v", stats)
	}
}

func TestARelayThatIsBehindDoesNotHedge(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	w.endpoints, w.resolver.behind = 2, func() bool { return true }
	w.fault = func(_ Leg, _ dns.Question, r *response) { r.delay = 3 * hedgeDelay }
	w.want(prodPod, "wiki.corp.example.", dns.TypeA, "NOERROR 192.0.2.1")
	if stats := w.resolver.Stats(); stats.Hedges != 0 {
		t.Errorf("stats are %+v", stats)
	}
}

func TestLostMessagesAreSentAgain(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	w.fault = func(_ Leg, _ dns.Question, r *response) {
		if len(w.upstream)%2 == 1 {
			r.msg = nil
		}
	}
	s, query := w.open(prodPod), w.question("db.", dns.TypeA)
	s.send(query)
	s.send(query)
	w.settle()
	if got := summary(s.onlyReply()); got != "NOERROR "+common+" 10.96.0.1" {
		t.Errorf("got %q", got)
	}
	w.wantUpstream("A db.", "A db.", "A "+common, "A "+common)
}

func TestPendingQueriesAreBounded(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	link := &countingLink{}
	flood := func(client netip.Addr, sockets int) {
		query := pack(t, w.question("db.", dns.TypeA))
		for range sockets {
			s := w.loop.NewSession(client, 1, link)
			for id := range maxPendingOfSession + 1 {
				query[0], query[1] = byte(id>>8), byte(id)
				s.Query(query, w.now)
			}
		}
	}
	wantPending := func(want int) {
		t.Helper()
		stats := w.resolver.Stats()
		if stats.Pending != want || int(stats.Overflow) != link.toEndpoint-want {
			t.Fatalf("stats are %+v after %d were forwarded, want %d pending", stats, link.toEndpoint, want)
		}
	}
	flood(stranger, 1)
	wantPending(maxPendingOfSession)
	flood(stranger, 8)
	wantPending(maxPendingOfClient)
	for i := range byte(64) {
		flood(netip.AddrFrom4([4]byte{10, 0, 0, i}), 1)
	}
	wantPending(maxPending)

	s := w.open(prodPod)
	s.send(w.question("db.", dns.TypeA))
	w.settle()
	if got := summary(s.onlyReply()); got != "NXDOMAIN" || w.resolver.Stats().Unanswered != maxPending {
		t.Errorf("past the bound: got %q and %+v", got, w.resolver.Stats())
	}
	w.want(prodPod, "db.", dns.TypeA, "NOERROR "+common+" 10.96.0.1")
}

func TestCloseLeavesNothing(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	s := w.open(prodPod)
	for range 3 {
		s.send(w.question("db.", dns.TypeA))
	}
	s.session.Close()
	if next, pending := w.loop.Tick(w.now), w.resolver.Stats().Pending; !next.IsZero() || pending != 0 {
		t.Errorf("a timer at %v and %d pending", next, pending)
	}
}

// countingLink has one endpoint, and costs nothing.
type countingLink struct {
	toEndpoint, toClient int
}

func (l *countingLink) ToEndpoint(leg Leg, _ []byte) bool {
	if leg == 0 {
		l.toEndpoint++
	}
	return leg == 0
}

func (*countingLink) EndpointOf(leg Leg) netip.AddrPort { return endpointOf(leg) }
func (l *countingLink) ToClient([]byte)                 { l.toClient++ }
func (l *countingLink) Outrun(Leg)                      {}

// roundTrip returns a function that passes one query and its reply through a session.
func roundTrip(w *world, name string) func() {
	question := w.question(name, dns.TypeA)
	query, reply := pack(w.t, question), pack(w.t, w.zone.answer(question))
	s := w.loop.NewSession(prodPod, 1, &countingLink{})
	return func() {
		s.Query(query, w.now)
		if len(s.pending) > 0 {
			s.Reply(0, reply, w.now)
		}
	}
}

func TestCommonQueriesAllocateNothing(t *testing.T) {
	for _, name := range []string{common, outside} {
		if allocs := testing.AllocsPerRun(100, roundTrip(newWorld(t, testConfig(contract.DNSRetry)), name)); allocs != 0 {
			t.Errorf("%s: %v allocations", name, allocs)
		}
	}
}

func BenchmarkCommonQuery(b *testing.B) {
	pass := roundTrip(newWorld(b, testConfig(contract.DNSRetry)), common)
	for b.Loop() {
		pass()
	}
}
