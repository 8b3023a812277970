package datapath

import (
	"bytes"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/dnscache"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
)

const testToken = 7

// dnsRig has a pod with a lease, and a DNS Service for it, in each family.
type dnsRig struct {
	*rig
	queries map[model.Family]packet
	answers map[dnscache.Key]*dnscache.Answer
}

func newDNSRig(t testing.TB) dnsRig {
	r, g := dnsRig{newRig(t), map[model.Family]packet{}, map[dnscache.Key]*dnscache.Answer{}}, newGenerator()
	link := hostnet.Link{Index: loopbackIndex, MAC: make(net.HardwareAddr, 6), Pod: true}
	must(t, r.SetHost(&hostnet.State{Links: []hostnet.Link{link}}))
	for _, family := range model.Families() {
		query := packet{protocol: model.UDP, from: g.addrPort(family, clientNet), to: g.addrPort(family, frontendNet)}
		name := model.ServiceName{Namespace: "kube-system", Name: family.String()}
		r.apply(&model.Service{Name: name, Ports: []model.Port{{
			Key: model.PortKey{Service: name, Protocol: model.UDP, Family: family}, Lane: model.Relay, DNS: true,
			Frontends: []model.Frontend{{Kind: model.ClusterIP, Addr: query.to}},
			Endpoints: []model.Endpoint{{Addr: g.addrPort(family, endpointNet), Ready: true, InCluster: true}},
		}}})
		r.queries[family] = query
		r.lease(query, time.Hour)
	}
	return r
}

func (r dnsRig) lease(query packet, duration time.Duration) {
	asker := dnscache.Asker{Link: loopbackIndex, Client: query.from.Addr(), Frontend: query.to}
	must(r.t, r.DNSCache().PutLease(asker, dnscache.Lease{Token: testToken, Until: time.Now().Add(duration)}))
}

// keep caches so many addresses for the query. The answer is 10.5 s old, and outlives any test.
func (r dnsRig) keep(query *dns.Msg, addresses int, edit func(*dnscache.Answer)) []byte {
	reply, question := new(dns.Msg).SetReply(query), query.Question[0]
	reply.Extra = query.Extra
	for i := range addresses {
		header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: uint32(260 + i)}
		record := dns.RR(&dns.A{Hdr: header, A: net.IPv4(192, 0, 2, byte(i))})
		if question.Qtype == dns.TypeAAAA {
			record = &dns.AAAA{Hdr: header, AAAA: net.ParseIP(fmt.Sprint("2001:db8::", i))}
		}
		reply.Answer = append(reply.Answer, record)
	}
	packed, err := query.Pack()
	must(r.t, err)
	answer := dnscache.Lay(packed, reply)
	answer.Received, answer.Life = time.Now().Add(-10500*time.Millisecond), 255*time.Second
	if edit != nil {
		edit(answer)
	}
	must(r.t, r.DNSCache().PutAnswer(testToken, answer))
	r.answers[answer.Key] = answer
	return packed
}

// check runs a query, and reports whether eBPF answered it. An answer must be the one that Go would give.
func (r dnsRig) check(t *testing.T, query packet) bool {
	before := time.Now()
	got, err := r.try(arriving, query.frame())
	must(t, err)
	if got.verdict != redirect {
		if !bytes.Equal(got.frame, query.frame()) {
			t.Fatalf("a miss became % x", got.frame)
		}
		return false
	}
	answer := r.answers[dnscache.Key(dnscache.AppendKey(nil, query.payload))]
	if answer == nil {
		t.Fatalf("% x was answered with % x", query.payload, got.frame)
	}
	// The kernel's clock is coarse, and the TTLs may have counted down during the run.
	const tick = 20 * time.Millisecond
	var want []byte
	for at := before.Add(-tick); at.Before(time.Now().Add(2 * tick)); at = at.Add(tick) {
		reply := query.between(query.to, query.from)
		reply.payload = answer.AppendReply(nil, query.payload, at)
		want = reply.frame()
		if query.from.Addr().Is4() {
			const dontFragmentAt = 6
			want[ethernetSize+dontFragmentAt] = 0x40
			sumIPv4(want[ethernetSize : ethernetSize+20])
		}
		if bytes.Equal(got.frame, want) {
			return true
		}
	}
	t.Fatalf("the reply is\n% x, want\n% x", got.frame, want)
	return true
}

func (g generator) dnsQuery() *dns.Msg {
	var name string
	for range 1 + g.IntN(4) {
		// The last four lie next to the letters.
		name += strings.Repeat([]string{"a", "z", "0", "-", `\@`, "[", "`", "{"}[g.IntN(8)], 1+g.IntN(20)) + "."
	}
	query := new(dns.Msg).SetQuestion(name, []uint16{dns.TypeA, dns.TypeAAAA}[g.IntN(2)])
	query.Id = uint16(g.Uint32())
	if kind := g.IntN(3); kind > 0 {
		query.SetEdns0(1232, false)
		if kind > 1 {
			query.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_COOKIE{Code: dns.EDNS0COOKIE, Cookie: "0123456789abcdef"}}
		}
	}
	return query
}

func TestDNSHitsAreWhatGoWouldAnswer(t *testing.T) {
	const runs = 400
	r, g := newDNSRig(t), newGenerator()
	for i := range runs {
		msg, query := g.dnsQuery(), r.queries[model.Families()[i%2]]
		r.keep(msg, 1+g.IntN(7), nil)
		msg.Id, msg.Question[0].Name = uint16(g.Uint32()),
			strings.Replace(strings.ToUpper(msg.Question[0].Name), "Z", "z", 3)
		if opt := msg.IsEdns0(); opt != nil && len(opt.Option) > 0 {
			opt.Option[0] = &dns.EDNS0_COOKIE{Code: dns.EDNS0COOKIE, Cookie: fmt.Sprintf("%x", g.bytes(8))}
		}
		var err error
		query.payload, err = msg.Pack()
		must(t, err)
		query.unsummed = query.from.Addr().Is4() && i%3 == 0
		if !r.check(t, query) {
			t.Fatalf("no hit for\n%v", msg)
		}
	}
	if flows, hits := r.countFlows(), r.stats().DNSHits; flows != 0 || hits != runs {
		t.Errorf("%d hits were counted, and made %d flows", hits, flows)
	}
}

func TestDNSMisses(t *testing.T) {
	r := newDNSRig(t)
	query := r.queries[model.IPv4]
	query.payload = r.keep(new(dns.Msg).SetQuestion("example.", dns.TypeHTTPS), 1, nil)
	expired := r.keep(new(dns.Msg).SetQuestion("expired.", dns.TypeA), 1,
		func(a *dnscache.Answer) { a.Life = 10 * time.Second })
	for name, edit := range map[string]func(*packet){
		"another client": func(p *packet) { p.from = netip.AddrPortFrom(p.from.Addr().Next(), 4000) },
		"an expired one": func(p *packet) { p.payload = expired },
		"IP options":     func(p *packet) { p.extension = 1 },
		"a longer query": func(p *packet) { p.payload = append(slices.Clone(p.payload), 0) },
		// The number of this type is the code of the letter A.
		"another type": func(p *packet) { p.payload = bytes.Replace(p.payload, []byte{0, 'A'}, []byte{0, 'a'}, 1) },
	} {
		other := query
		edit(&other)
		if r.check(t, other) {
			t.Errorf("%s was answered", name)
		}
	}
	if !r.check(t, query) {
		t.Fatal("the query itself was not answered")
	}

	r.lease(query, -time.Second)
	for age, want := range map[time.Duration]bool{time.Second: true, dnscache.LeaseTime: false} {
		r.edit(r.find(route{first: query, client: query.from, frontend: query.to}).ID, func(flow *bpf.CFlow) {
			flow.Sides[endpointSide].Peer.Timestamp = kernelMilliseconds() - uint32(age.Milliseconds())
		})
		if got := r.check(t, query); got != want {
			t.Errorf("without a lease, %v after a reply on the flow: answered %t", age, got)
		}
	}
}

func TestDNSAddressesComeInEveryOrder(t *testing.T) {
	r := newDNSRig(t)
	for qtype, size := range map[uint16]int{dns.TypeA: 4, dns.TypeAAAA: 16} {
		query, orders := r.queries[model.IPv6], map[string]bool{}
		query.payload = r.keep(new(dns.Msg).SetQuestion("pool.", qtype), 4, func(a *dnscache.Answer) {
			a.Shuffle = dnscache.Shuffle{First: 1, Count: 3, Size: size}
		})
		for range 300 {
			got, reply, order := r.expectVerdict("a hit", arriving, query.frame(), redirect), new(dns.Msg), ""
			must(t, reply.Unpack(got.frame[ethernetSize+40+8:]))
			for _, record := range reply.Answer {
				order += record.String()[len(record.String())-1:]
			}
			orders[strings.ReplaceAll(order, ":", "0")] = true
		}
		if got := fmt.Sprint(slices.Sorted(maps.Keys(orders))); got != "[0123 0132 0213 0231 0312 0321]" {
			t.Errorf("the orders were %s", got)
		}
	}
}

func TestTheDNSCacheReadsBackWhatWasPut(t *testing.T) {
	r, g := newDNSRig(t), newGenerator()
	for range 20 {
		r.keep(g.dnsQuery(), 3, func(a *dnscache.Answer) { a.Shuffle = dnscache.Shuffle{First: 1, Count: 2, Size: 4} })
	}
	leases, answers, err := r.DNSCache().Contents()
	if err != nil || len(leases) != len(r.queries) || len(answers[testToken]) != len(r.answers) {
		t.Fatalf("%v, %v, %v", leases, answers, err)
	}
	for _, got := range answers[testToken] {
		if diff := cmp.Diff(r.answers[got.Key], got, cmpopts.EquateApproxTime(time.Second)); diff != "" {
			t.Error(diff)
		}
	}
	if bpf.CDnsLimitDNS_MOST_ANSWERS != dnscache.MostAnswers || bpf.CDnsLimitDNS_MOST_ASKERS != dnscache.MostAskers ||
		time.Duration(bpf.CDnsLimitDNS_LEASE_MS)*time.Millisecond != dnscache.LeaseTime {
		t.Error("Go and eBPF disagree on a limit")
	}
}

// FuzzDNSQuery checks that any payload either passes unchanged, or gets the reply that Go would give.
func FuzzDNSQuery(f *testing.F) {
	r, g := newDNSRig(f), newGenerator()
	for range 12 {
		query := r.keep(g.dnsQuery(), 2, nil)
		f.Add(query, true)
		for range 10 {
			damaged := bytes.Clone(query)
			damaged[g.IntN(len(damaged))] ^= 1 << g.IntN(8)
			f.Add(damaged[:len(damaged)-g.IntN(2)], false)
		}
	}
	f.Fuzz(func(t *testing.T, payload []byte, ipv6 bool) {
		query := r.queries[model.Families()[count(ipv6)]]
		query.payload = payload
		if len(payload) < 1400 {
			r.check(t, query)
		}
	})
}
