package dns

import (
	"math"
	"slices"

	"github.com/miekg/dns"
)

// maxTTL caps, in seconds, what the cache keeps and what a CNAME of ours claims.
// It is what CoreDNS caches for in a kubeadm cluster.
const maxTTL = 30

// reply is an endpoint's decoded reply.
type reply struct {
	msg *dns.Msg
	// ttl is the least of the records' TTLs, and bounded by the SOA's minimum.
	ttl uint32
	// hasSOA is true when a negative reply says for how long it holds.
	hasSOA bool
}

// decode returns nil for anything but a well-formed response.
func decode(bytes []byte) *reply {
	r := &reply{msg: new(dns.Msg), ttl: maxTTL}
	if err := r.msg.Unpack(bytes); err != nil {
		if !r.msg.Truncated {
			return nil
		}
		// Some servers truncate in the middle of a record.
		r.msg = &dns.Msg{MsgHdr: r.msg.MsgHdr}
	}
	if !r.msg.Response {
		return nil
	}
	for _, record := range slices.Concat(r.msg.Answer, r.msg.Ns, r.msg.Extra) {
		if header := record.Header(); header.Rrtype != dns.TypeOPT {
			r.ttl = min(r.ttl, validTTL(header.Ttl))
		}
	}
	for _, record := range r.msg.Ns {
		if soa, ok := record.(*dns.SOA); ok {
			r.ttl, r.hasSOA = min(r.ttl, validTTL(soa.Minttl)), true
		}
	}
	return r
}

// validTTL reads a TTL with its top bit set as zero, as RFC 2181 asks.
func validTTL(ttl uint32) uint32 {
	if ttl > math.MaxInt32 {
		return 0
	}
	return ttl
}

func (r *reply) isEmpty() bool { return len(r.msg.Answer) == 0 && !r.msg.Truncated }
