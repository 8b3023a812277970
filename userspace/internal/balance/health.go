package balance

import (
	"net/netip"
	"time"
)

const (
	// One failure can be a lost SYN. Three in a row are a pattern.
	strikesToSkip = 3
	// A skip starts short, for a pod that is restarting, and doubles up to about
	// the time that Kubernetes takes to notice a dead node.
	firstSkip   = 2 * time.Second
	longestSkip = 30 * time.Second
	// When a skip ends, one flow tries the endpoint, and has this long to report
	// before another does.
	trialTime = time.Second
)

// health is the record of an endpoint whose last attempt failed.
type health struct {
	strikes int
	skip    time.Duration // the length of the latest skip
	until   time.Time
	onTrial bool
}

func (h health) skipped(now time.Time) bool { return now.Before(h.until) }

// Failed records that the endpoint refused a flow or left it unanswered.
func (p *Port) Failed(endpoint netip.AddrPort, now time.Time) {
	if _, listed := p.Spec().Endpoint(endpoint); !listed {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	h := p.failing[endpoint]
	h.strikes++
	// Attempts that were under way when a skip began do not lengthen it.
	if h.strikes >= strikesToSkip && (h.onTrial || !h.skipped(now)) {
		if h.skip == 0 {
			p.logChange("skipping an endpoint that keeps failing", endpoint)
		}
		h.skip = min(max(2*h.skip, firstSkip), longestSkip)
		h.until, h.onTrial = now.Add(h.skip), false
		p.registry.skips.Add(1)
	}
	if p.failing == nil {
		p.failing = map[netip.AddrPort]health{}
	}
	p.failing[endpoint] = h
}

// Answered clears the endpoint's record.
func (p *Port) Answered(endpoint netip.AddrPort) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.failing[endpoint].skip > 0 {
		p.logChange("a skipped endpoint answers again", endpoint)
	}
	delete(p.failing, endpoint)
}

func (p *Port) logChange(message string, endpoint netip.AddrPort) {
	if p.registry.changeLog.Allow() {
		p.registry.log.Info(message, "service", p.Spec().Key.String(), "endpoint", endpoint)
	}
}

// IsSkipped reports whether new flows avoid the endpoint.
func (p *Port) IsSkipped(endpoint netip.AddrPort, now time.Time) bool {
	if p == nil {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failing[endpoint].skipped(now)
}

// beginTrial keeps other flows off an endpoint whose skip has just run out.
func (p *Port) beginTrial(endpoint netip.AddrPort, now time.Time) {
	if h := p.failing[endpoint]; h.skip > 0 && !h.skipped(now) {
		h.until, h.onTrial = now.Add(trialTime), true
		p.failing[endpoint] = h
	}
}

func (p *Port) countSkipped(now time.Time) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	count := 0
	for _, h := range p.failing {
		if h.skipped(now) {
			count++
		}
	}
	return count
}
