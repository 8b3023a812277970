package dns

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
)

// stub is how a C library's resolver treats the replies of one step of its walk.
type stub struct {
	name string
	// stopsWhenEmpty: a name that exists ends the walk, even without addresses.
	stopsWhenEmpty bool
	// stopsAtAlias: so does a CNAME that leads to no address.
	stopsAtAlias bool
}

// lookup walks as a pod in prod with ndots:5, and returns the addresses.
func (s stub) lookup(host string, qtypes []uint16, ask func(name string, qtypes []uint16) []*dns.Msg) []string {
	for _, suffix := range []string{"prod.svc.cluster.local.", "svc.cluster.local.", "cluster.local.", "corp.example.",
		""} {
		var addresses []string
		denied, alias := false, false
		for _, reply := range ask(host+suffix, qtypes) {
			denied = denied || reply.Rcode == dns.RcodeNameError
			alias = alias || hasType(reply.Answer, dns.TypeCNAME)
			for _, record := range reply.Answer {
				if record.Header().Rrtype != dns.TypeCNAME {
					addresses = append(addresses, dns.Field(record, 1))
				}
			}
		}
		if !denied && (len(addresses) > 0 || s.stopsWhenEmpty || alias && s.stopsAtAlias) {
			slices.Sort(addresses)
			return addresses
		}
	}
	return nil
}

func randomHost(random *rand.Rand) string {
	var host string
	for range 1 + random.IntN(2) {
		host += []string{"a.", "b.", "prod.", "svc."}[random.IntN(4)]
	}
	return host
}

func randomZone(t *testing.T, random *rand.Rand) zone {
	t.Helper()
	var text strings.Builder
	text.WriteString("four.target. 9 A 192.0.2.1\n")
	owners := map[string]bool{}
	for i := range 14 {
		owner := randomHost(random) +
			[]string{"prod.svc.cluster.local.", "svc.cluster.local.", "corp.example.", ""}[random.IntN(4)]
		if !owners[owner] {
			data := []string{
				fmt.Sprint("A 10.0.0.", i), fmt.Sprint("AAAA fd00::", i), "TXT x", "CNAME four.target.",
				"CNAME gone.target.",
			}
			fmt.Fprintf(&text, "%s 9 %s\n", owner, data[random.IntN(len(data))])
		}
		owners[owner] = true
	}
	return parseZone(t, text.String())
}

// TestPodsResolveWhatTheyWouldWithoutHelp compares, over random zones and with
// replies that are late or come from a hedge, each lookup with an unassisted one.
func TestPodsResolveWhatTheyWouldWithoutHelp(t *testing.T) {
	stubs := []stub{{name: "glibc", stopsAtAlias: true}, {name: "musl", stopsWhenEmpty: true}, {name: "go"}}
	families := [][]uint16{{dns.TypeA}, {dns.TypeAAAA}, {dns.TypeA, dns.TypeAAAA}}
	var shortcuts uint64
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		w := newWorld(t, testConfig([]contract.DNSMode{contract.DNSRetry, contract.DNSShortcut}[seed%2]))
		w.resolver.config.Cache = seed%4 < 2
		w.zone, w.endpoints = randomZone(t, random), 2
		w.fault = func(leg Leg, _ dns.Question, r *response) {
			if leg == 0 && random.IntN(8) == 0 {
				r.delay = time.Duration(random.IntN(400)) * time.Millisecond
			}
		}
		for range 20 {
			s, host, qtypes := stubs[random.IntN(3)], randomHost(random), families[random.IntN(3)]
			got := s.lookup(host, qtypes, w.askTogether)
			want := s.lookup(host, qtypes, func(name string, qtypes []uint16) (replies []*dns.Msg) {
				for _, qtype := range qtypes {
					replies = append(replies, w.zone.answer(w.question(name, qtype)))
				}
				return replies
			})
			if !slices.Equal(got, want) {
				t.Fatalf("seed %d: %s looks for %s %v: got %v, want %v, in\n%v", seed, s.name, host, qtypes, got, want,
					w.zone)
			}
		}
		shortcuts += w.resolver.Stats().Shortcuts.Found
	}
	if shortcuts < 200 {
		t.Errorf("only %d shortcuts found a name", shortcuts)
	}
}

func (w *world) askTogether(name string, qtypes []uint16) []*dns.Msg {
	s := w.open(prodPod)
	for _, qtype := range qtypes {
		s.send(w.question(name, qtype))
	}
	w.settle()
	if len(s.received) != len(qtypes) {
		w.t.Fatalf("%s: %d replies to %d queries", name, len(s.received), len(qtypes))
	}
	replies := make([]*dns.Msg, len(qtypes))
	for i, packed := range s.received {
		replies[i] = unpack(w.t, packed)
	}
	return replies
}

// FuzzQuery checks that whatever a client sends is forwarded as it is, and that
// a query which is followed gets one reply with its own ID and question.
func FuzzQuery(f *testing.F) {
	seeds := newWorld(f, testConfig(contract.DNSShortcut))
	for _, name := range []string{"db.", "Wiki.", common, outside, `a\.b\000.`, "."} {
		f.Add(pack(f, seeds.question(name, dns.TypeAAAA)))
		f.Add(pack(f, withCookie(seeds.question(name, dns.TypeA), "0123456789abcdef")))
	}
	f.Fuzz(func(t *testing.T, msg []byte) {
		w := newWorld(t, withCache(contract.DNSShortcut))
		s := w.open(prodPod)
		s.session.Query(msg, w.now)
		answerable := len(w.inFlight) > 0
		w.settle()
		if !bytes.Equal(s.sent[0], msg) {
			t.Fatalf("forwarded %x", s.sent[0])
		}
		if asked, followed := parseQuery(msg); followed && answerable {
			if len(s.received) != 1 {
				t.Fatalf("%d replies", len(s.received))
			}
			checkReply(t, asked, s.received[0])
		}
	})
}

// FuzzRewrite gives a walk arbitrary flags and records, as the denial and as the
// reply about a candidate.
func FuzzRewrite(f *testing.F) {
	seeds := newWorld(f, testConfig(contract.DNSShortcut))
	seeds.zone = append(seeds.zone, manyAddresses(f, "big.", 60)...)
	denial := pack(f, seeds.zone.answer(seeds.question("nope.", dns.TypeA)))
	for _, name := range []string{common, "alias.prod.svc.cluster.local.", "big.", "six.prod.svc.cluster.local.", "nope."} {
		found := pack(f, seeds.zone.answer(withCookie(seeds.question(name, dns.TypeA), "0123456789abcdef")))
		f.Add(denial, found, dns.TypeA, false)
		f.Add(denial, found, dns.TypeAAAA, true)
	}
	f.Fuzz(func(t *testing.T, denial, found []byte, qtype uint16, shortcut bool) {
		w := newWorld(t, withCache(contract.DNSShortcut))
		w.fault = func(_ Leg, _ dns.Question, r *response) { r.msg = nil }
		question := w.question(map[bool]string{false: "Db.", true: outside}[shortcut], qtype)
		asked, followed := parseQuery(pack(t, question))
		if !followed {
			return
		}
		// The second round meets what the first left in the cache.
		for range 2 {
			s := w.open(prodPod)
			s.send(question)
			for len(s.received) == 0 {
				sent, _ := parseQuery(s.sent[len(s.sent)-1])
				template := found
				if sent.name().equal(asked.name()) {
					template = denial
				}
				s.session.Reply(0, graft(sent, template), w.now)
			}
			w.settle()
			if !bytes.Equal(s.received[0], graft(asked, denial)) {
				checkReply(t, asked, s.received[0])
			}
			w.now = w.now.Add(time.Second)
		}
	})
}

// graft returns a reply to the query that has the flags and records of template.
func graft(query message, template []byte) []byte {
	reply := bytes.Clone(query.bytes[:query.nameEnd+4])
	if parsed, ok := parseMessage(template); ok {
		copy(reply[flagsOffset:headerSize], template[flagsOffset:])
		reply = append(reply, template[parsed.nameEnd+4:]...)
	}
	return reply
}

func checkReply(t *testing.T, asked message, reply []byte) {
	t.Helper()
	question := asked.bytes[headerSize : asked.nameEnd+4]
	if uint16At(reply, 0) != asked.id() || !bytes.HasPrefix(reply[headerSize:], question) ||
		uint16At(reply, flagsOffset)&flagResponse == 0 || len(reply) > asked.datagramLimit() {
		t.Fatalf("the reply to %x is %x", asked.bytes, reply)
	}
}

func TestMappedAddressesAreKnownPods(t *testing.T) {
	w := newWorld(t, testConfig(contract.DNSRetry))
	w.want(netip.AddrFrom16(prodPod.As16()), "db.", dns.TypeA, "NOERROR "+common+" 10.96.0.1")
}
