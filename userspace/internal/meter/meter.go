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

	protocol                              model.Protocol
	flows, bytesOut, bytesIn, dialRetries atomic.Uint64
	stays                                 map[contract.Outcome]*atomic.Uint64
	failures                              map[contract.Failure]*atomic.Uint64
	localhost                             map[model.Family]*localhost
}

type localhost struct{ flows, failures atomic.Uint64 }

// New returns the meter of a loop that serves the protocol.
func New(protocol model.Protocol) *Meter {
	families := model.Families()
	return &Meter{
		protocol:  protocol,
		stays:     oneEach[atomic.Uint64](contract.Stays()),
		failures:  oneEach[atomic.Uint64](contract.Failures()),
		localhost: oneEach[localhost](families[:]),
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
func (m *Meter) Flow(frontend netip.AddrPort) {
	m.flows.Add(1)
	if frontend.Addr().IsLoopback() {
		m.localhost[model.FamilyOf(frontend.Addr())].flows.Add(1)
	}
}

// Failure counts a connection reset or a datagram dropped.
func (m *Meter) Failure(frontend netip.AddrPort, why contract.Failure) {
	m.failures[why].Add(1)
	if frontend.Addr().IsLoopback() {
		m.localhost[model.FamilyOf(frontend.Addr())].failures.Add(1)
	}
}

// Bytes counts payload from the client, or else from the endpoint.
func (m *Meter) Bytes(fromClient bool, n int) {
	if fromClient {
		m.bytesOut.Add(uint64(n))
	} else {
		m.bytesIn.Add(uint64(n))
	}
}

// DialRetry counts a dial that moved on to another endpoint.
func (m *Meter) DialRetry() {
	m.dialRetries.Add(1)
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
	traffic := &stats.TCP
	if m.protocol == model.UDP {
		traffic = &stats.UDP
	}
	traffic.Flows += m.flows.Load()
	traffic.BytesOut += m.bytesOut.Load()
	traffic.BytesIn += m.bytesIn.Load()
	traffic.Handoffs += m.Handoffs.Load()
	stats.DialRetries += m.dialRetries.Load()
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
