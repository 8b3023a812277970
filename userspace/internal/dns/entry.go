package dns

import (
	"hash/maphash"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/dnscache"
	"github.com/sluice-proxy/sluice/internal/model"
)

// maxDenialTTL is how many seconds the cache keeps word that a name, or one of its types, does not exist.
const maxDenialTTL = 5

// entry is a cached reply. Its Answer never changes, so it may be read without the cache's lock.
type entry struct {
	*dnscache.Answer
	// services are those whose making, change or deletion would make the answer wrong.
	services []model.ServiceName
	order    order
	// usable is false if the entry is kept only to learn the order of its records.
	usable   bool
	inKernel bool
}

func (e *entry) serves(now time.Time) bool { return e.usable && now.Before(e.Expires()) }

// newEntry returns nil for a reply that may not be cached. old is the question's last entry, or nil.
func (c *cache) newEntry(question message, bytes []byte, old *entry, now time.Time) *entry {
	reply := decode(bytes)
	if reply == nil || reply.life(question.qtype()) == 0 {
		return nil
	}
	services, agrees := c.directory.check(question, reply.msg, c.view.Load().domain.Name)
	if !agrees {
		return nil
	}
	e := &entry{Answer: dnscache.Lay(question.bytes, reply.msg), services: services}
	if e.Answer == nil || e.Size() > question.datagramLimit() {
		return nil
	}
	e.Received, e.Life = now, reply.life(question.qtype())
	if old != nil {
		e.order = old.order
	}
	e.order = e.order.after(reply.msg)
	switch {
	case largestSet(reply.msg.Answer) < 2:
		e.usable = true
	case e.order.varies:
		e.Shuffle, e.usable = addressesToShuffle(reply.msg.Answer)
	default:
		e.usable = e.order.evidence == enoughEvidence
	}
	return e
}

// life returns how long the reply may be cached. That is zero for an error, a truncated reply, or a negative reply
// without an SOA record.
func (r *reply) life(qtype uint16) time.Duration {
	msg, seconds := r.msg, uint32(0)
	switch {
	case msg.Truncated || len(msg.Question) != 1:
	case msg.Rcode == dns.RcodeSuccess && slices.ContainsFunc(msg.Answer, isOfType(qtype)):
		seconds = r.ttl
	case r.hasSOA && (msg.Rcode == dns.RcodeSuccess || msg.Rcode == dns.RcodeNameError):
		seconds = min(r.ttl, maxDenialTTL)
	}
	return time.Duration(seconds) * time.Second
}

func isOfType(rrtype uint16) func(dns.RR) bool {
	return func(record dns.RR) bool { return record.Header().Rrtype == rrtype }
}

// order is what the replies to one question have shown of the order of their records. Some servers rotate
// them to spread load, and others sort them by preference. One reply cannot show which kind has answered.
type order struct {
	// set is a hash of the latest records that ignores their order, and sequence one that does not.
	set, sequence uint64
	// evidence measures how sure it is that the order is fixed: a server that shuffles would have kept the order seen
	// so far with a chance of one in evidence.
	evidence int
	varies   bool
}

const enoughEvidence = 256

// after returns what is known once the reply has been seen as well.
func (o order) after(reply *dns.Msg) order {
	size := largestSet(reply.Answer)
	if size < 2 {
		return o
	}
	next := order{evidence: 1, varies: o.varies}
	for _, record := range reply.Answer {
		hash := maphash.String(keySeed, dataOf(record))
		next.set, next.sequence = next.set+hash, next.sequence*31+hash
	}
	switch {
	case next.set == o.set && next.sequence != o.sequence:
		next.varies = true
	case next.set == o.set || o.evidence == enoughEvidence:
		next.evidence = min(o.evidence*size, enoughEvidence)
	}
	return next
}

// memory is how long an entry is kept after it has expired, so that its order need not be learnt again.
func (o order) memory() time.Duration {
	if o.evidence == 0 {
		return 0
	}
	return 5 * time.Minute
}

func dataOf(record dns.RR) string {
	return strings.TrimPrefix(record.String(), record.Header().String())
}

// largestSet counts the longest run of records that have one name and type.
func largestSet(records []dns.RR) int {
	largest := 0
	for len(records) > 0 {
		size := sizeOfFirstSet(records)
		largest, records = max(largest, size), records[size:]
	}
	return largest
}

func sizeOfFirstSet(records []dns.RR) int {
	first, size := records[0].Header(), 1
	for _, record := range records[1:] {
		if header := record.Header(); header.Rrtype != first.Rrtype || !strings.EqualFold(header.Name, first.Name) {
			break
		}
		size++
	}
	return size
}

// addressesToShuffle fails unless the only records that could rotate are one name's addresses.
func addressesToShuffle(records []dns.RR) (dnscache.Shuffle, bool) {
	first := 0
	for sizeOfFirstSet(records[first:]) == 1 {
		first++
	}
	count := sizeOfFirstSet(records[first:])
	size := map[uint16]int{dns.TypeA: 4, dns.TypeAAAA: 16}[records[first].Header().Rrtype]
	misfit := func(record dns.RR) bool { return int(record.Header().Rdlength) != size }
	if size == 0 || slices.ContainsFunc(records[first:first+count], misfit) || largestSet(records[first+count:]) > 1 {
		return dnscache.Shuffle{}, false
	}
	return dnscache.Shuffle{First: first, Count: count, Size: size}, true
}
