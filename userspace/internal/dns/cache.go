package dns

import (
	"errors"
	"hash/maphash"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice-proxy/sluice/internal/dnscache"
)

// One pod's answers never evict another's. A pod may have assuredAnswersOfPod while the cache has any room, and up to
// maxAnswersOfPod while it is less than half full.
const (
	assuredAnswersOfPod = 128
	maxAnswersOfPod     = 2048
	maxAskersOfPod      = 64
	// askerMemory is how long an asker without answers is remembered.
	askerMemory = time.Minute
)

// cache holds each pod's answers. eBPF has a copy of each, except those that are too large for its map and those that
// the relay must see being served (see mustSee).
type cache struct {
	kernel dnscache.Kernel
	view   *atomic.Pointer[view]
	log    *slog.Logger
	// faultLog keeps a kernel that is short of memory from flooding the log.
	faultLog rate.Sometimes

	mu     sync.Mutex
	askers map[dnscache.Asker]*asker
	// pods is keyed by ifindex, since a pod can forge source addresses but not the link that it sends on.
	pods      map[uint32]*pod
	entries   int
	directory directory
}

type asker struct {
	id    dnscache.Asker
	token dnscache.Token
	pod   *pod
	// until is the end of its lease, and active when a server last replied to it.
	until, active time.Time
	entries       map[dnscache.Key]*entry
}

type pod struct {
	askers, entries int
	// turnedAway holds the hashes of recent keys that were not cached because the pod's quota was full. A key that
	// comes a second time is worth evicting another answer for.
	turnedAway *[4096]uint32
}

func newCache(kernel dnscache.Kernel, view *atomic.Pointer[view], log *slog.Logger) *cache {
	return &cache{
		kernel: kernel, view: view, log: log, faultLog: rate.Sometimes{Interval: time.Minute},
		askers: map[dnscache.Asker]*asker{}, pods: map[uint32]*pod{}, directory: newDirectory(),
	}
}

func (c *cache) report(err error) {
	if err != nil && !errors.Is(err, dnscache.ErrTooLarge) {
		c.faultLog.Do(func() { c.log.Warn("cannot update the kernel's DNS cache", "error", err) })
	}
}

func (c *cache) len() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.entries
}

// find returns the answer to a question. permitted is true if the asker needs no lease.
func (c *cache) find(id dnscache.Asker, question message, permitted bool, now time.Time) *dnscache.Answer {
	c.mu.Lock()
	defer c.mu.Unlock()
	a := c.askers[id]
	if e := a.liveEntry(question, now); e != nil && (permitted || now.Before(a.until)) {
		return e.Answer
	}
	return nil
}

// kernelDenies reports whether eBPF would answer the question with NXDOMAIN.
func (c *cache) kernelDenies(id dnscache.Asker, question message, now time.Time) bool {
	var buffer [maxQuerySize]byte
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.askers[id].liveEntry(question, now)
	return e != nil && e.inKernel && isDenial(e.AppendReply(buffer[:0], question.bytes, now))
}

// liveEntry returns nil if there is none, also for a nil asker.
func (a *asker) liveEntry(question message, now time.Time) *entry {
	if a == nil {
		return nil
	}
	var buffer [maxQuerySize]byte
	if e := a.entries[dnscache.Key(dnscache.AppendKey(buffer[:0], question.bytes))]; e != nil && e.serves(now) {
		return e
	}
	return nil
}

// offer keeps the reply to a question, if it may be kept and there is room. The denial of a walk's probe stays out of
// eBPF's map, where it would count as evidence that the client has made that walk itself.
func (c *cache) offer(id dnscache.Asker, question message, reply []byte, isProbe bool, now time.Time) {
	var buffer [maxQuerySize]byte
	c.mu.Lock()
	defer c.mu.Unlock()
	a := c.askers[id]
	if a == nil {
		return
	}
	key := dnscache.AppendKey(buffer[:0], question.bytes)
	old := a.entries[dnscache.Key(key)]
	// A stream of names that are never asked again must cost little, and not push out the pod's useful ones.
	if old == nil && !c.hasRoom(a.pod) && !a.pod.isRepeated(key) {
		return
	}
	e := c.newEntry(question, reply, old, now)
	if old != nil {
		c.remove(a, old)
	}
	if e == nil || old == nil && !c.makeRoom(a) {
		return
	}
	c.add(a, e)
	onlyInGo := isProbe && isDenial(reply) || c.view.Load().searchListOf(id.Client).mustSee(question, reply)
	if e.serves(now) && !onlyInGo {
		err := c.kernel.PutAnswer(a.token, e.Answer)
		e.inKernel = err == nil
		c.report(err)
	}
}

func (c *cache) hasRoom(p *pod) bool {
	if p.entries < assuredAnswersOfPod {
		return c.entries < dnscache.MostAnswers
	}
	return p.entries < maxAnswersOfPod && c.entries < dnscache.MostAnswers/2
}

// makeRoom drops one of the asker's own answers, at random, unless there is room.
func (c *cache) makeRoom(a *asker) bool {
	if c.hasRoom(a.pod) {
		return true
	}
	for _, e := range a.entries {
		c.remove(a, e)
		return true
	}
	return false
}

var keySeed = maphash.MakeSeed()

func (p *pod) isRepeated(key []byte) bool {
	if p.turnedAway == nil {
		p.turnedAway = new([4096]uint32)
	}
	hash := maphash.Bytes(keySeed, key)
	slot, mark := &p.turnedAway[hash%uint64(len(p.turnedAway))], uint32(hash>>32)
	repeated := *slot == mark
	*slot = mark
	return repeated
}

func (c *cache) add(a *asker, e *entry) {
	a.entries[e.Key] = e
	a.pod.entries++
	c.entries++
}

func (c *cache) remove(a *asker, e *entry) {
	c.withdraw(a, e)
	delete(a.entries, e.Key)
	a.pod.entries--
	c.entries--
}

// withdraw removes an answer from eBPF's map, and leaves it in Go's cache.
func (c *cache) withdraw(a *asker, e *entry) {
	if e.inKernel {
		e.inKernel = false
		c.report(c.kernel.DeleteAnswer(a.token, e.Key))
	}
}

// removeIf looks at every answer, which takes a few milliseconds when the cache is full.
func (c *cache) removeIf(unwanted func(*entry) bool) {
	for _, a := range c.askers {
		for _, e := range a.entries {
			if unwanted(e) {
				c.remove(a, e)
			}
		}
	}
}

func (c *cache) clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.removeIf(func(*entry) bool { return true })
}

// addAsker returns nil if there is no room.
func (c *cache) addAsker(id dnscache.Asker) *asker {
	p := c.pods[id.Link]
	if p == nil {
		p = new(pod)
	}
	if p.askers == maxAskersOfPod || len(c.askers) == dnscache.MostAskers {
		return nil
	}
	p.askers++
	a := &asker{id: id, token: c.view.Load().tokenOf(id), pod: p, entries: map[dnscache.Key]*entry{}}
	c.pods[id.Link], c.askers[id] = p, a
	return a
}

func (c *cache) removeAsker(a *asker) {
	c.report(c.kernel.DeleteLease(a.id))
	for _, e := range a.entries {
		c.remove(a, e)
	}
	delete(c.askers, a.id)
	a.pod.askers--
	if a.pod.askers == 0 {
		delete(c.pods, a.id.Link)
	}
}

func (c *cache) tidy(now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, a := range c.askers {
		for _, e := range a.entries {
			switch age := now.Sub(e.Expires()); {
			case age >= e.order.memory():
				c.remove(a, e)
			case age >= 0:
				c.withdraw(a, e)
			}
		}
		if len(a.entries) == 0 && now.Sub(a.active) > askerMemory {
			c.removeAsker(a)
		}
	}
}
