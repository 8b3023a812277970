package dns

import (
	"encoding/binary"
	"sync"
	"time"

	"github.com/miekg/dns"
)

const (
	maxCacheEntries = 8192
	// maxCachedSize is the largest reply kept: the usual limit of EDNS.
	maxCachedSize = 1232
)

// cache holds the endpoints' replies to the questions of shortcuts. It has two
// generations. When the young one is full the old one is dropped, so what was
// not used since the last turn goes first.
type cache struct {
	mu         sync.Mutex
	young, old map[string]*reply
}

func (c *cache) get(key []byte, now time.Time) *reply {
	c.mu.Lock()
	defer c.mu.Unlock()
	known, young := c.young[string(key)]
	if !young {
		known = c.old[string(key)]
	}
	if known == nil || known.remaining(now) == 0 {
		return nil
	}
	if !young {
		c.store(string(key), known)
	}
	return known
}

func (c *cache) put(key []byte, r *reply) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.store(string(key), r)
}

func (c *cache) store(key string, r *reply) {
	if c.young == nil || len(c.young) >= maxCacheEntries/2 {
		c.young, c.old = make(map[string]*reply), c.young
	}
	delete(c.old, key)
	c.young[key] = r
}

func (c *cache) len() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.young) + len(c.old)
}

// usesCache is false for a query with EDNS options. The reply to a cookie or a
// client subnet is meant for that one client.
func (w *walk) usesCache() bool { return w.shortcut && len(w.query.asked.opt()) <= optSize }

// cacheKey holds all that a reply may depend on. The namespace is part of it
// because a server may answer each namespace differently.
func (w *walk) cacheKey(buffer []byte, about name, qtype uint16) []byte {
	asked := w.query.asked
	buffer = binary.BigEndian.AppendUint64(buffer, uint64(w.query.session.port))
	buffer = binary.BigEndian.AppendUint16(buffer, asked.flags())
	buffer = binary.BigEndian.AppendUint16(buffer, qtype)
	buffer = append(about.appendLower(buffer), byte(len(asked.opt())))
	return append(append(buffer, asked.opt()...), w.namespace...)
}

func (w *walk) recall(about name, qtype uint16, now time.Time) *reply {
	if !w.usesCache() {
		return nil
	}
	var buffer [256]byte
	r := w.query.resolver()
	known := r.cache.get(w.cacheKey(buffer[:0], about, qtype), now)
	if known == nil {
		r.counts.cacheMisses.Add(1)
	} else {
		r.counts.cacheHits.Add(1)
	}
	return known
}

func (w *walk) remember(about name, qtype uint16, r *reply) {
	if w.usesCache() && r.isCacheable(qtype) {
		w.query.resolver().cache.put(w.cacheKey(nil, about, qtype), r)
	}
}

func (r *reply) isCacheable(qtype uint16) bool {
	if r.ttl == 0 || r.size > maxCachedSize || r.msg.Truncated {
		return false
	}
	if answer := r.msg.Answer; r.msg.Rcode == dns.RcodeSuccess && len(answer) > 0 && answer[len(answer)-1].Header().Rrtype == qtype {
		return true
	}
	return r.hasSOA && (r.msg.Rcode == dns.RcodeSuccess || r.msg.Rcode == dns.RcodeNameError)
}
