package dns

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/miekg/dns"
)

// foundReply makes the reply about the candidate into one about the client's name.
func (w *walk) foundReply(found *reply) *dns.Msg {
	msg := found.msg
	// The endpoint vouched for the candidate, not for our CNAME.
	msg.Authoritative, msg.AuthenticatedData = false, false
	if msg.Rcode == dns.RcodeNameError {
		// The walk has found the name with an A query. NXDOMAIN for AAAA then only means that it has no IPv6 address.
		msg.Rcode = dns.RcodeSuccess
	}
	// An error gets no CNAME, and nor does an empty reply in a shortcut. On an empty reply glibc goes on to its next
	// suffix, as it would without sluice, but it stops at a CNAME that leads to no address.
	if msg.Rcode != dns.RcodeSuccess || w.shortcut && found.isEmpty() {
		return msg
	}
	alias := &dns.CNAME{
		Hdr: dns.RR_Header{
			Name:   w.query.asked.name().String(),
			Rrtype: dns.TypeCNAME,
			Class:  dns.ClassINET,
			Ttl:    min(w.ttl, found.ttl),
		},
		Target: w.candidate.String(),
	}
	msg.Answer = slices.Insert(msg.Answer, 0, dns.RR(alias))
	return msg
}

// failureReply is SERVFAIL, with the flags and EDNS options of the denial.
func (w *walk) failureReply() *dns.Msg {
	msg := w.denial.msg
	msg.Rcode, msg.Authoritative, msg.AuthenticatedData = dns.RcodeServerFailure, false, false
	msg.Ns = nil
	return msg
}

// encode gives msg the client's ID and question, and fits it to the client's
// limit. Records that cannot be encoded again make it a SERVFAIL.
func (q *query) encode(msg *dns.Msg) []byte {
	limit := dns.MaxMsgSize
	if !q.session.stream {
		limit = q.asked.datagramLimit()
	}
	msg.Id = q.asked.id()
	msg.Question = []dns.Question{{Name: q.asked.name().String(), Qtype: q.asked.qtype(), Qclass: dns.ClassINET}}
	msg.Truncate(limit)
	if packed, err := msg.Pack(); err == nil && len(packed) <= limit {
		return packed
	}
	failure := bytes.Clone(q.asked.bytes[:q.asked.nameEnd+4])
	binary.BigEndian.PutUint16(failure[flagsOffset:], q.asked.flags()&^maskRcode|flagResponse|dns.RcodeServerFailure)
	binary.BigEndian.PutUint16(failure[additionalsOffset:], 0)
	return failure
}

// String returns the name in presentation format.
func (n name) String() string {
	text, _, _ := dns.UnpackDomainName(n, 0) // A name is valid by construction.
	return text
}
