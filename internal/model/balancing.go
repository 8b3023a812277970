package model

import "time"

// Balancing is what a Service asks for beyond a random choice among its endpoints. The zero value asks for nothing.
type Balancing struct {
	Algorithm Algorithm
	// SlowStart is how long a new endpoint takes to reach its full share.
	SlowStart time.Duration
	// Hold is how long a new TCP connection may wait for an endpoint.
	Hold time.Duration
	// Proxy is the version of the PROXY header that an endpoint gets at the start of a TCP connection.
	Proxy ProxyVersion
}

// Algorithm is a way to choose among endpoints. The kernel's maps hold these numbers.
type Algorithm uint8

// The algorithms.
const (
	Random Algorithm = iota
	RoundRobin
	LeastConnection
	SourceHash
)

// AlgorithmNames lists the algorithms' names, in the order of their numbers.
func AlgorithmNames() []string {
	return []string{"random", "round-robin", "least-connection", "source-hash"}
}

func (a Algorithm) String() string {
	if names := AlgorithmNames(); int(a) < len(names) {
		return names[a]
	}
	return "unknown"
}

// ProxyVersion is 1 or 2, or 0 for no PROXY header.
type ProxyVersion uint8

// DefaultWeight is that of an endpoint whose slice gives none.
const DefaultWeight = 100

// IsWeighted reports whether the endpoints that take new flows differ in weight.
func (p *Port) IsWeighted() bool {
	var first uint16
	for _, endpoint := range p.Endpoints {
		if !endpoint.TakesFlows() {
			continue
		}
		if first != 0 && endpoint.Weight != first {
			return true
		}
		first = endpoint.Weight
	}
	return false
}
