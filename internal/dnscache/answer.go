package dnscache

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"
)

// mostBytes is the largest reply that is kept: the usual limit of EDNS.
const mostBytes = 1232

// ttlToData is the distance from the start of a record's TTL to its data: four bytes of TTL and two of RDLENGTH.
const ttlToData = 6

// Answer is a cached reply in wire format. It records the offsets that differ from one use to the next, so that eBPF
// can build a reply from it without parsing.
type Answer struct {
	Key    Key
	Header [HeaderSize]byte
	// Records is all that follows the question. TTLs holds the offset there of each TTL that counts down.
	Records []byte
	TTLs    []int
	Shuffle Shuffle
	// EchoesCookie is true if the records end with the query's client cookie.
	EchoesCookie bool
	Received     time.Time
	// Life is in whole seconds, and at most the least TTL.
	Life time.Duration
}

// Shuffle names the address records that change places from one reply to the next.
type Shuffle struct {
	// First is the index in Answer.TTLs of the first such record, and Size is the length of one address in bytes.
	First, Count, Size int
}

// Lay lays out the reply to a query. It returns nil if the reply could not serve another query
// of the same key, or would be too large.
func Lay(query []byte, reply *dns.Msg) *Answer {
	key := AppendKey(nil, query)
	name, nameEnd, err := dns.UnpackDomainName(key, HeaderSize)
	start := nameEnd + typeAndClassSize
	if err != nil || start != questionEnd(key) {
		return nil
	}
	packed, err := (&dns.Msg{MsgHdr: reply.MsgHdr, Extra: optOf(reply)}).Pack()
	if err != nil {
		return nil
	}
	a := &Answer{Key: Key(key), Header: [HeaderSize]byte(packed)}
	for i, count := range [...]int{1, len(reply.Answer), len(reply.Ns), len(reply.Extra)} {
		binary.BigEndian.PutUint16(a.Header[4+2*i:], uint16(count))
	}
	clear(a.Header[:idSize])
	if !a.layRecords(name, start, slices.Concat(reply.Answer, reply.Ns, reply.Extra), query) {
		return nil
	}
	return a
}

func optOf(reply *dns.Msg) []dns.RR {
	if opt := reply.IsEdns0(); opt != nil {
		return []dns.RR{opt}
	}
	return nil
}

func (a *Answer) layRecords(name string, start int, records []dns.RR, query []byte) bool {
	var buffer [mostBytes]byte
	// Compression may point at the question's whole name, but not at its suffixes. Each reply echoes the question in
	// the client's letter case, which would otherwise leak into other names.
	pointers := map[string]int{name: HeaderSize}
	end := start
	for i, record := range records {
		header := record.Header()
		if strings.EqualFold(header.Name, name) {
			header.Name = name
		}
		var err error
		if end, err = dns.PackRR(record, buffer[:], end, pointers, true); err != nil {
			return false
		}
		data := end - int(header.Rdlength)
		if header.Rrtype != dns.TypeOPT {
			a.TTLs = append(a.TTLs, data-ttlToData-start)
			continue
		}
		if data == end {
			continue
		}
		// EDNS options can be cached only if they repeat the query's own, in the last record. Any other option, such as
		// a server cookie, is meant for that one query.
		if i < len(records)-1 || !bytes.Equal(buffer[data:end], query[min(start+optSize, len(query)):]) {
			return false
		}
		a.EchoesCookie = cookieOf(query) != nil
	}
	a.Records = bytes.Clone(buffer[start:end])
	return len(a.Records) > 0
}

// Size returns the length in bytes of a reply made from the answer.
func (a *Answer) Size() int { return questionEnd([]byte(a.Key)) + len(a.Records) }

// Expires returns when the answer may no longer be given.
func (a *Answer) Expires() time.Time { return a.Received.Add(a.Life) }

// AppendReply appends the reply to a query that has the answer's key. eBPF does the same.
func (a *Answer) AppendReply(buffer, query []byte, now time.Time) []byte {
	buffer = append(append(buffer, query[:idSize]...), a.Header[idSize:]...)
	buffer = append(append(buffer, query[HeaderSize:questionEnd(query)]...), a.Records...)
	records := buffer[len(buffer)-len(a.Records):]
	age := uint32(min(max(now.Sub(a.Received), 0), a.Life) / time.Second)
	for _, at := range a.TTLs {
		binary.BigEndian.PutUint32(records[at:], binary.BigEndian.Uint32(records[at:])-age)
	}
	rand.Shuffle(a.Shuffle.Count, func(i, j int) {
		first, second := a.address(records, i), a.address(records, j)
		for k := range first {
			first[k], second[k] = second[k], first[k]
		}
	})
	if a.EchoesCookie {
		copy(records[len(records)-cookieSize:], cookieOf(query))
	}
	return buffer
}

func (a *Answer) address(records []byte, index int) []byte {
	return records[a.TTLs[a.Shuffle.First+index]+ttlToData:][:a.Shuffle.Size]
}
