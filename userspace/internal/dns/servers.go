package dns

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

const (
	// leastSilence is how long an endpoint must say nothing to count as silent,
	// when there is no other to compare it with.
	leastSilence = time.Second
	// suffixRest is how long retries leave out a suffix whose server is silent.
	suffixRest = 30 * time.Second
	// serverMemory is how long an endpoint's last reply is remembered.
	serverMemory = 5 * time.Minute
)

// servers remembers how the DNS endpoints, and the servers behind them, have been answering.
type servers struct {
	mu   sync.Mutex
	last map[netip.AddrPort]lastReply
	// prompt is when any endpoint of the port last answered within hedgeDelay.
	prompt map[model.PortID]time.Time
	// resting holds the suffixes that are left out, and until when.
	resting map[string]time.Time
	latency contract.DNSLatency
}

type lastReply struct {
	at   time.Time
	took time.Duration
}

func newServers() *servers {
	return &servers{
		last: map[netip.AddrPort]lastReply{}, prompt: map[model.PortID]time.Time{}, resting: map[string]time.Time{},
	}
}

func (s *servers) noteReply(port model.PortID, endpoint netip.AddrPort, took time.Duration, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.last[endpoint] = lastReply{now, took}
	if took < hedgeDelay {
		s.prompt[port] = now
	}
	bounds := contract.DNSLatencyBounds()
	bucket, _ := slices.BinarySearch(bounds[:], took)
	s.latency.Counts[bucket]++
	s.latency.Sum += took
}

// isSilent tells a dead endpoint from a slow one. The endpoint must have answered no one since the question was sent.
// As well, either another endpoint has answered promptly since, or the wait is far longer than its last reply took.
func (s *servers) isSilent(port model.PortID, endpoint netip.AddrPort, sent, now time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := s.last[endpoint]
	return !last.at.After(sent) && (s.prompt[port].After(sent) || now.Sub(sent) >= max(leastSilence, 2*last.took))
}

func (s *servers) noteSilentSuffix(suffix name, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.resting[string(suffix)] = now.Add(suffixRest)
}

func (s *servers) isSilentFor(suffix name, now time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return now.Before(s.resting[string(suffix)])
}

func (s *servers) latencies() contract.DNSLatency {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.latency
}

func (s *servers) tidy(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.last, func(_ netip.AddrPort, last lastReply) bool { return now.Sub(last.at) > serverMemory })
	maps.DeleteFunc(s.prompt, func(_ model.PortID, at time.Time) bool { return now.Sub(at) > serverMemory })
	maps.DeleteFunc(s.resting, func(_ string, until time.Time) bool { return now.After(until) })
}
