package udp

import (
	"cmp"
	"errors"
	"log/slog"
	"net/netip"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/dns"
)

const (
	// trust is how long a cached flow is used before the kernel is asked again.
	trust = 250 * time.Millisecond
	// handoffDatagrams is how many datagrams a flow needs for a hand-off. An exchange of a query or two is not worth
	// one.
	handoffDatagrams = 5
	// Most DNS clients use a socket for one lookup, so their flows are dropped soon after it.
	briefIdle = time.Second
)

// flow is a cached entry of the kernel's table.
type flow struct {
	contract.Flow
	server *Server
	port   *balance.Port
	// spec is the port's state when the flow was last checked.
	spec                   *model.Port
	started, used, checked time.Time
	datagrams              int
	bytesOut, bytesIn      uint64
	// offered is true once the flow has had its one chance of a hand-off.
	offered bool
	// brief is true of a DNS flow that expires after briefIdle. It is cleared if the flow has pending queries or
	// branches by then, which expiry would lose.
	brief bool
	// session and branches are for DNS.
	session        *dns.Session
	branches       []contract.Flow
	previous, next *flow
}

func (s *Server) fromClient(from, to netip.AddrPort, payload []byte) {
	f := s.cache.byClient[path{from, to}]
	if f == nil || !s.isCurrent(f) {
		f = s.admit(from, to)
		if f == nil {
			return
		}
	}
	f.bytesOut += uint64(len(payload))
	s.count(f, true, payload)
	if f.session != nil {
		f.session.Query(payload, s.loop.Now())
		return
	}
	s.send(&f.Flow.ToEndpoint, payload)
}

func (s *Server) fromEndpoint(from, to netip.AddrPort, payload []byte) {
	f := s.cache.byEndpoint[path{from, to}]
	if f == nil || !s.isCurrent(f) {
		s.passOn(from, to, payload)
		return
	}
	f.bytesIn += uint64(len(payload))
	s.count(f, false, payload)
	if f.session != nil {
		leg, endpoint := f.legOf(path{from, to})
		f.port.Answered(endpoint, f.Client.Addr(), s.loop.Now())
		f.session.Reply(leg, payload, s.loop.Now())
		return
	}
	s.send(&f.Flow.ToClient, payload)
}

// passOn forwards a reply for a flow that the cache does not hold.
func (s *Server) passOn(from, to netip.AddrPort, payload []byte) {
	found, err := s.config.Kernel.Find(model.UDP, from, to)
	if err != nil {
		s.meter.Failure(netip.AddrPort{}, contract.FailedNoFlow)
		return
	}
	s.meter.Bytes(false, len(payload))
	s.send(&found.ToClient, payload)
}

func (s *Server) count(f *flow, fromClient bool, payload []byte) {
	f.used = s.loop.Now()
	f.datagrams++
	s.cache.touch(f)
	s.meter.Bytes(fromClient, len(payload))
	if s.config.Handoff && !f.offered && !f.isDNS() &&
		f.datagrams >= handoffDatagrams && f.used.Sub(f.started) >= s.config.HandoffDelay {
		f.offered = true
		s.ripe = append(s.ripe, f)
	}
}

// isCurrent reports whether the kernel and the Service still agree with the
// cached flow, and removes one that they do not.
func (s *Server) isCurrent(f *flow) bool {
	now, spec := s.loop.Now(), f.port.Spec()
	if spec == f.spec && now.Sub(f.checked) < trust {
		return true
	}
	found, err := s.config.Kernel.Find(model.UDP, f.Client, f.Frontend)
	if err != nil || found.ID != f.ID || !keepsFlows(spec, f.Endpoint) || spec.DNS != f.spec.DNS ||
		spec.DNS && found.InKernel != f.InKernel {
		s.drop(f, "outdated")
		return false
	}
	f.spec, f.checked = spec, now
	return true
}

func keepsFlows(spec *model.Port, addr netip.AddrPort) bool {
	endpoint, listed := spec.Endpoint(addr)
	return listed && endpoint.KeepsFlows()
}

// admit caches a client's flow, and gives it an endpoint unless it has a good one.
func (s *Server) admit(from, to netip.AddrPort) *flow {
	found, err := s.config.Kernel.Find(model.UDP, from, to)
	if err != nil {
		s.meter.Failure(to, contract.FailedNoFlow)
		return nil
	}
	now, port := s.loop.Now(), s.registry.Port(found.Port)
	f := &flow{Flow: found, server: s, port: port, spec: port.Spec(), started: now, checked: now}
	if f.needsConnecting() {
		if failure := s.connect(f); failure != "" {
			s.meter.Failure(f.Frontend, failure)
			s.config.Kernel.ReportGivingUp(f.ID)
			return nil
		}
	}
	if f.isDNS() && !f.InKernel {
		f.followDNS(found.Attempt == 0 && !found.Endpoint.IsValid())
	}
	if len(s.cache.byClient) >= s.config.UDPFlows {
		s.meter.Evictions.Add(1)
		s.drop(cmp.Or(s.cache.oldest(false), s.cache.oldest(true)), "evicted")
	}
	s.cache.add(f)
	return f
}

// isFixed reports whether the relay must keep the flow's endpoint. The datagrams of a client on the node have passed
// DNAT by the time that the relay gets them.
func (f *flow) isFixed() bool { return f.FromNode && !f.IsLocalhost() }

// needsConnecting is true of a flow that the relay has yet to take up, or whose endpoint has gone.
func (f *flow) needsConnecting() bool {
	if f.InKernel {
		return false
	}
	// f.port is nil if the kernel knows a Service port that the relay does not. The kernel's endpoint then stands.
	return f.Attempt == 0 || f.port != nil && !f.isFixed() && !keepsFlows(f.spec, f.Endpoint)
}

func (s *Server) connect(f *flow) contract.Failure {
	s.meter.Flow(f.Frontend)
	// A flow whose conntrack entry is older than its record comes with an endpoint, and keeps it while that is usable.
	// A DNS flow also moves if its endpoint is being skipped, since any other server can answer it.
	endpoint := f.Endpoint
	if !f.isFixed() && (!keepsFlows(f.spec, endpoint) || f.spec.DNS &&
		f.port.IsSkipped(endpoint, f.Client.Addr(), s.loop.Now())) {
		choice, _ := f.port.Pick(f.Set, f.Client.Addr(), nil, s.loop.Now())
		endpoint = choice.Endpoint
	}
	if !endpoint.IsValid() {
		return s.leaveToKernel(f)
	}
	switch err := s.config.Kernel.Connect(&f.Flow, endpoint); {
	case errors.Is(err, contract.ErrNoEndpoint):
		return s.leaveToKernel(f)
	case errors.Is(err, contract.ErrNoPort):
		return contract.FailedNoPort
	case errors.Is(err, contract.ErrNoFlow) && !f.IsLocalhost():
		// eBPF has sent the flow direct meanwhile, and knows where this datagram goes.
		f.InKernel = true
	case errors.Is(err, contract.ErrNoFlow):
		return contract.FailedNoFlow
	case err != nil:
		f.port.Failed(endpoint, f.Client.Addr(), balance.Refusal, s.loop.Now())
		return contract.FailedDial
	}
	if s.logs() {
		s.log(f, "UDP flow relayed", slog.String("source", f.Flow.ToEndpoint.From.String()))
	}
	return ""
}

// leaveToKernel sends a flow direct when the relay has no endpoint for it that the kernel knows. That happens briefly
// after a change to a Service, which reaches the relay before the kernel's maps.
func (s *Server) leaveToKernel(f *flow) contract.Failure {
	if s.config.Kernel.SendDirect(f.ID, nil, contract.Undiverted) != nil {
		return contract.FailedNoEndpoint
	}
	f.InKernel = true
	return ""
}

func (s *Server) handOff(f *flow) {
	if outcome, err := s.config.Kernel.Offer(f.ID, contract.Drain{}); err != nil || outcome != contract.Taken {
		return
	}
	if !f.InKernel {
		s.meter.Handoffs.Add(1)
	}
	s.drop(f, "handoff")
}

func (s *Server) expire() {
	now := s.loop.Now()
	s.dns.Tidy(now)
	for f := s.cache.oldest(true); f != nil && now.Sub(f.used) >= briefIdle; f = s.cache.oldest(true) {
		if f.session.Idle() && f.branches == nil {
			s.drop(f, "idle")
			continue
		}
		f.brief, f.used = false, now
		s.cache.touch(f)
	}
	for f := s.cache.oldest(false); f != nil && now.Sub(f.used) >= s.config.UDPIdle; f = s.cache.oldest(false) {
		s.drop(f, "idle")
	}
}

// drop takes a flow out of the cache, and leaves it in the kernel.
func (s *Server) drop(f *flow, why string) {
	if !s.cache.holds(f) {
		return
	}
	s.cache.remove(f)
	if f.session != nil {
		f.session.Close()
	}
	if s.logs() {
		s.log(f, "UDP flow left the relay", slog.String("end", why), slog.Uint64("bytesOut", f.bytesOut),
			slog.Uint64("bytesIn", f.bytesIn), slog.Duration("age", s.loop.Now().Sub(f.started)))
	}
}
