package dns

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/dnscache"
	"github.com/sluice-proxy/sluice/internal/model"
)

var (
	prodPod   = netip.MustParseAddr("10.244.0.2")
	stagePod  = netip.MustParseAddr("fd00:244::3")
	customPod = netip.MustParseAddr("10.244.0.4")
	stranger  = netip.MustParseAddr("192.0.2.9")
)

const testZone = `
db.prod.svc.cluster.local.            20 A     10.96.0.1
db.stage.svc.cluster.local.           20 A     10.96.0.2
only.default.svc.cluster.local.       20 A     10.96.0.3
six.prod.svc.cluster.local.           20 AAAA  fd00:96::6
six.corp.example.                     20 A     192.0.2.6
_pg._tcp.db.prod.svc.cluster.local.   20 SRV   0 1 5432 db.prod.svc.cluster.local.
alias.prod.svc.cluster.local.         20 CNAME www.example.com.
dangling.example.com.                 20 CNAME gone.example.com.
dangling.example.com.corp.example.    20 A     192.0.2.7
wiki.corp.example.                    20 A     192.0.2.1
mail.own.example.                     20 A     192.0.2.2
www.example.com.                      60 A     192.0.2.3
www.example.com.                      60 AAAA  2001:db8::3
www.example.com.                      60 TXT   hello
four.example.com.                      3 A     192.0.2.4
`

// negativeTTL is the minimum of the zone's SOA.
const negativeTTL = 5

// zone answers as a recursive server would.
type zone []dns.RR

func parseZone(t testing.TB, text string) zone {
	t.Helper()
	var records zone
	parser := dns.NewZoneParser(strings.NewReader(text), ".", "")
	for record, ok := parser.Next(); ok; record, ok = parser.Next() {
		records = append(records, record)
	}
	if err := parser.Err(); err != nil {
		t.Fatal(err)
	}
	return records
}

func (z zone) answer(query *dns.Msg) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	if opt := query.IsEdns0(); opt != nil {
		reply.Extra = []dns.RR{opt}
	}
	question := query.Question[0]
	for next := question.Name; next != ""; {
		owner, exists := next, false
		next = ""
		for _, record := range z {
			exists = exists || dns.IsSubDomain(owner, record.Header().Name)
			if !strings.EqualFold(record.Header().Name, owner) {
				continue
			}
			if alias, ok := record.(*dns.CNAME); ok && question.Qtype != dns.TypeCNAME {
				reply.Answer, next = append(reply.Answer, record), alias.Target
			} else if record.Header().Rrtype == question.Qtype {
				reply.Answer = append(reply.Answer, record)
			}
		}
		if !exists {
			reply.Rcode = dns.RcodeNameError
		}
	}
	if !hasType(reply.Answer, question.Qtype) {
		header := dns.RR_Header{Name: ".", Rrtype: dns.TypeSOA, Class: dns.ClassINET, Ttl: 30}
		reply.Ns = []dns.RR{&dns.SOA{Hdr: header, Ns: "ns.", Mbox: "admin.", Minttl: negativeTTL}}
	}
	return reply
}

func hasType(records []dns.RR, rrtype uint16) bool {
	return slices.ContainsFunc(records, func(record dns.RR) bool { return record.Header().Rrtype == rrtype })
}

// response is what an endpoint does about a query. A nil msg is silence.
type response struct {
	msg   *dns.Msg
	delay time.Duration
}

// world is a resolver among simulated endpoints, on a clock of its own.
type world struct {
	t        testing.TB
	resolver *Resolver
	loop     *Loop
	kernel   *fakeKernel
	zone     zone
	now      time.Time
	inFlight []packet
	nextID   uint16

	endpoints int
	// fault may change the response of a healthy endpoint.
	fault func(leg Leg, question dns.Question, r *response)
	// upstream lists what the endpoints were asked, as "TYPE name".
	upstream []string
}

type packet struct {
	at    time.Time
	to    *socket
	leg   Leg
	bytes []byte
}

func testConfig(mode contract.DNSMode) contract.DNSConfig {
	return contract.DNSConfig{Mode: mode, ClusterDomain: "cluster.local", NodeSuffixes: []string{"corp.example"}}
}

func testPods() map[netip.Addr]model.DNSClient {
	return map[netip.Addr]model.DNSClient{
		prodPod:   {Namespace: "prod", ClusterSearch: true},
		stagePod:  {Namespace: "stage", ClusterSearch: true, Searches: []string{"Own.Example."}},
		customPod: {Namespace: "prod", Searches: []string{"own.example"}},
	}
}

func newWorld(t testing.TB, config contract.DNSConfig) *world {
	t.Helper()
	w := &world{t: t, kernel: newFakeKernel(), zone: parseZone(t, testZone), now: time.Now(), endpoints: 1}
	w.start(config, clusterIPService("prod", "db", "10.96.0.1"), clusterIPService("stage", "db", "10.96.0.2"))
	return w
}

// start makes a new resolver, as a daemon that starts does.
func (w *world) start(config contract.DNSConfig, services ...*model.Service) {
	w.resolver = NewResolver(config, w.kernel, func() bool { return false }, slog.New(slog.DiscardHandler))
	w.loop = w.resolver.NewLoop()
	w.setPods(testPods())
	w.resolver.Apply(services)
	if err := errors.Join(w.resolver.Prune(), w.resolver.Adopt(w.now)); err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) setPods(pods map[netip.Addr]model.DNSClient) {
	if err := w.resolver.SetNode(&model.Node{DNSClients: pods}); err != nil {
		w.t.Fatal(err)
	}
}

func clusterIPService(namespace, name, ip string) *model.Service {
	service := &model.Service{Name: model.ServiceName{Namespace: namespace, Name: name}}
	service.Ports = []model.Port{{
		Key:       model.PortKey{Service: service.Name, Name: "pg", Protocol: model.TCP},
		Frontends: []model.Frontend{{Addr: netip.AddrPortFrom(netip.MustParseAddr(ip), 5432)}},
	}}
	return service
}

// settle runs until nothing is left to happen, and checks that nothing is pending.
func (w *world) settle() {
	w.t.Helper()
	w.runWhile(func() bool { return true })
	if pending := w.resolver.Stats().Pending; pending != 0 {
		w.t.Fatalf("%d queries are pending without a timer", pending)
	}
}

func (w *world) runWhile(waiting func() bool) {
	for waiting() {
		timer := w.loop.Tick(w.now)
		slices.SortStableFunc(w.inFlight, func(a, b packet) int { return a.at.Compare(b.at) })
		switch {
		case len(w.inFlight) > 0 && (timer.IsZero() || !w.inFlight[0].at.After(timer)):
			next := w.inFlight[0]
			w.inFlight, w.now = w.inFlight[1:], next.at
			next.to.session.Reply(next.leg, next.bytes, w.now)
			clear(next.bytes) // As the relay reuses its buffer.
		case !timer.IsZero():
			w.now = timer
		default:
			return
		}
	}
}

func (w *world) wantUpstream(want ...string) {
	w.t.Helper()
	if !slices.Equal(w.upstream, want) {
		w.t.Errorf("the endpoints were asked\n%q, want\n%q", w.upstream, want)
	}
	w.upstream = nil
}

// socket is one flow of a client, and its Link.
type socket struct {
	world   *world
	session *Session
	asker   dnscache.Asker
	// sent and received are the messages that left the session, either way.
	sent, received [][]byte
	receivedAt     time.Time
	outrun         []Leg
}

func (w *world) open(client netip.Addr) *socket {
	link := uint32(client.As16()[14])<<8 | uint32(client.As16()[15])
	s := &socket{world: w, asker: dnscache.Asker{Link: link, Client: client.Unmap()}}
	s.session = w.loop.NewSession(client, 1, s)
	s.session.UseCache(Origin{Asker: s.asker, IsNew: true}, s)
	return s
}

func (s *socket) ToEndpoint(leg Leg, msg []byte) bool {
	w := s.world
	if int(leg) >= w.endpoints {
		return false
	}
	s.sent = append(s.sent, bytes.Clone(msg))
	query := new(dns.Msg)
	if query.Unpack(msg) != nil || len(query.Question) != 1 {
		return true
	}
	question := query.Question[0]
	w.upstream = append(w.upstream, dns.Type(question.Qtype).String()+" "+question.Name)
	r := response{w.zone.answer(query), time.Millisecond}
	if w.fault != nil {
		w.fault(leg, question, &r)
	}
	if r.msg != nil {
		if asked, ok := parseQuery(msg); ok {
			r.msg.Truncate(asked.datagramLimit())
		}
		if packed, err := r.msg.Pack(); err == nil {
			w.inFlight = append(w.inFlight, packet{w.now.Add(r.delay), s, leg, packed})
		}
	}
	return true
}

func (s *socket) ToClient(msg []byte) {
	s.received, s.receivedAt = append(s.received, bytes.Clone(msg)), s.world.now
}

func (s *socket) AnsweredPod() bool { return s.asker.Client != stranger }

func (*socket) EndpointOf(leg Leg) netip.AddrPort { return endpointOf(leg) }

func endpointOf(leg Leg) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, 1, byte(leg)}), 53)
}

func (s *socket) Outrun(leg Leg) { s.outrun = append(s.outrun, leg) }

func (s *socket) send(query *dns.Msg) {
	packed := pack(s.world.t, query)
	if reply := s.world.kernel.answer(s.asker, packed, s.world.now); reply != nil {
		s.ToClient(reply)
		return
	}
	s.session.Query(packed, s.world.now)
	clear(packed)
}

// onlyReply returns the one message that the client got.
func (s *socket) onlyReply() *dns.Msg {
	s.world.t.Helper()
	if len(s.received) != 1 {
		s.world.t.Fatalf("the client got %d replies, want 1", len(s.received))
	}
	return unpack(s.world.t, s.received[0])
}

func (w *world) question(name string, qtype uint16) *dns.Msg {
	query := new(dns.Msg).SetQuestion(name, qtype)
	w.nextID++
	query.Id = w.nextID
	return query
}

// exchange sends a query from a new socket and returns its one reply.
func (w *world) exchange(client netip.Addr, query *dns.Msg) *dns.Msg {
	w.t.Helper()
	s := w.open(client)
	s.send(query)
	w.settle()
	reply := s.onlyReply()
	if reply.Id != query.Id || !slices.Equal(reply.Question, query.Question) {
		w.t.Fatalf("the reply to\n%v\nis\n%v", query, reply)
	}
	return reply
}

func (w *world) want(client netip.Addr, name string, qtype uint16, want string) {
	w.t.Helper()
	if got := summary(w.exchange(client, w.question(name, qtype))); got != want {
		w.t.Errorf("%v asks %s %s: got %q, want %q", client, dns.Type(qtype), name, got, want)
	}
}

// summary is the rcode and the data of each answer.
func summary(reply *dns.Msg) string {
	text := dns.RcodeToString[reply.Rcode]
	for _, record := range reply.Answer {
		text += " " + strings.TrimPrefix(record.String(), record.Header().String())
	}
	return text
}

func pack(t testing.TB, msg *dns.Msg) []byte {
	t.Helper()
	packed, err := msg.Pack()
	if err != nil {
		t.Fatal(err)
	}
	return packed
}

func unpack(t testing.TB, packed []byte) *dns.Msg {
	t.Helper()
	msg := new(dns.Msg)
	if err := msg.Unpack(packed); err != nil {
		t.Fatalf("decode %x: %v", packed, err)
	}
	return msg
}

func failWith(r *response, rcode int) {
	r.msg.Rcode, r.msg.Answer, r.msg.Ns = rcode, nil, nil
}

func manyAddresses(t testing.TB, owner string, count int) zone {
	t.Helper()
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, "%s 20 A 10.1.%d.%d\n", owner, i/256, i%256)
	}
	return parseZone(t, text.String())
}
