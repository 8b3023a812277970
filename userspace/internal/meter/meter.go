// Package meter counts what the relay does.
package meter

import (
	"net/netip"
	"sync/atomic"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// Meter holds the counters of one event loop, so that no two loops contend for
// a cache line. It is safe for concurrent use.
type Meter struct {
	Handoffs, Drains, Evictions atomic.Uint64

	protocol  model.Protocol
	total     Service
	stays     map[contract.Outcome]*atomic.Uint64
	failures  map[contract.Failure]*atomic.Uint64
	localhost map[model.Family]*Service
}

// Service holds the counters of one Service.
type Service struct {
	flows, bytesOut, bytesIn, dialRetries, failures atomic.Uint64
}

// Read returns the counts.
func (s *Service) Read() contract.ServiceTraffic {
	return contract.ServiceTraffic{
		Flows: s.flows.Load(), BytesOut: s.bytesOut.Load(), BytesIn: s.bytesIn.Load(),
		DialRetries: s.dialRetries.Load(), Failures: s.failures.Load(),
	}
}

// New returns the meter of a loop that serves the protocol. In its methods, a
// nil *Service is one that is unknown or not counted.
func New(protocol model.Protocol) *Meter {
	families := model.Families()
	return &Meter{
		protocol:  protocol,
		stays:     oneEach[atomic.Uint64](contract.Stays()),
		failures:  oneEach[atomic.Uint64](contract.Failures()),
		localhost: oneEach[Service](families[:]),
	}
}

func oneEach[V any, K comparable](keys []K) map[K]*V {
	values := make(map[K]*V, len(keys))
	for _, key := range keys {
		values[key] = new(V)
	}
	return values
}

// Flow counts a new flow.
func (m *Meter) Flow(service *Service, frontend netip.AddrPort) {
	m.total.flows.Add(1)
	if service != nil {
		service.flows.Add(1)
	}
	if frontend.Addr().IsLoopback() {
		m.localhost[model.FamilyOf(frontend.Addr())].flows.Add(1)
	}
}

// Failure counts a connection reset or a datagram dropped.
func (m *Meter) Failure(service *Service, frontend netip.AddrPort, why contract.Failure) {
	m.failures[why].Add(1)
	if service != nil {
		service.failures.Add(1)
	}
	if frontend.Addr().IsLoopback() {
		m.localhost[model.FamilyOf(frontend.Addr())].failures.Add(1)
	}
}

// Bytes counts payload from the client, or else from the endpoint.
func (m *Meter) Bytes(service *Service, fromClient bool, n int) {
	m.total.addBytes(fromClient, n)
	if service != nil {
		service.addBytes(fromClient, n)
	}
}

func (s *Service) addBytes(fromClient bool, n int) {
	if fromClient {
		s.bytesOut.Add(uint64(n))
	} else {
		s.bytesIn.Add(uint64(n))
	}
}

// DialRetry counts a dial that moved on to another endpoint.
func (m *Meter) DialRetry(service *Service) {
	m.total.dialRetries.Add(1)
	if service != nil {
		service.dialRetries.Add(1)
	}
}

// Stay counts a flow that the kernel will not take.
func (m *Meter) Stay(why contract.Outcome) {
	if counter := m.stays[why]; counter != nil {
		counter.Add(1)
	}
}

// Sum returns the meters' total, with every key present.
func Sum(meters ...*Meter) contract.Stats {
	stats := contract.Stats{
		Stays:     map[contract.Outcome]uint64{},
		Failures:  map[contract.Failure]uint64{},
		Localhost: map[model.Family]contract.Localhost{},
	}
	for _, m := range meters {
		m.addTo(&stats)
	}
	return stats
}

func (m *Meter) addTo(stats *contract.Stats) {
	traffic, total := &stats.TCP, m.total.Read()
	if m.protocol == model.UDP {
		traffic = &stats.UDP
	}
	traffic.Flows += total.Flows
	traffic.BytesOut += total.BytesOut
	traffic.BytesIn += total.BytesIn
	traffic.Handoffs += m.Handoffs.Load()
	stats.DialRetries += total.DialRetries
	stats.Drains += m.Drains.Load()
	stats.Evictions += m.Evictions.Load()
	for why, counter := range m.stays {
		stats.Stays[why] += counter.Load()
	}
	for why, counter := range m.failures {
		stats.Failures[why] += counter.Load()
	}
	for family, counters := range m.localhost {
		sum := stats.Localhost[family]
		sum.Flows += counters.flows.Load()
		sum.Failures += counters.failures.Load()
		stats.Localhost[family] = sum
	}
}
