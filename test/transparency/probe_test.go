package transparency

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

// silence is how long a client waits before it takes a flow as dropped. It covers the first retransmission of a SYN,
// which a proxy may treat differently from the SYN itself.
const silence = 1300 * time.Millisecond

// A destination is an address and port in each family.
type destination func(lab.Family) netip.AddrPort

func at(addresses lab.Addresses, port int) destination {
	return func(family lab.Family) netip.AddrPort { return addresses.At(family, port) }
}

// A path is what a client needs to start a flow.
type path struct {
	from     *lab.Host
	protocol lab.Protocol
	to       netip.AddrPort
}

func (p path) String() string {
	return fmt.Sprintf("%s from %s to %s", p.protocol, p.from.Name(), p.to)
}

func (p path) family() lab.Family { return lab.FamilyOf(p.to.Addr()) }

// outcome makes one round trip on a new flow. A TCP flow counts as refused or dropped only if it had no handshake.
func (p path) outcome(timeout time.Duration) lab.Outcome {
	conn, err := p.from.Dial(p.protocol, p.to, timeout)
	if err != nil {
		return lab.OutcomeOf(err)
	}
	defer conn.Close()
	_, err = conn.Ask()
	switch {
	case err != nil && p.protocol == lab.TCP:
		return "connected, and then " + lab.OutcomeOf(err)
	case errors.Is(err, syscall.EPERM): // The sender's own OUTPUT hook dropped the datagram.
		return lab.Dropped
	}
	return lab.OutcomeOf(err)
}

type paths []path

// between returns a path for each protocol in each family.
func between(from *lab.Host, to destination) paths {
	var all paths
	for _, protocol := range lab.Protocols {
		for _, family := range lab.Families {
			all = append(all, path{from, protocol, to(family)})
		}
	}
	return all
}

func (all paths) only(protocol lab.Protocol) paths {
	return slices.DeleteFunc(slices.Clone(all), func(p path) bool { return p.protocol != protocol })
}

// check tries all paths at once, so that their waits overlap, and reports each error with its path.
func (all paths) check(t *testing.T, try func(path) error) {
	t.Helper()
	failures := make([]error, len(all))
	var running sync.WaitGroup
	for i, p := range all {
		running.Go(func() { failures[i] = try(p) })
	}
	running.Wait()
	for i, err := range failures {
		if err != nil {
			t.Errorf("%s: %v", all[i], err)
		}
	}
}

func (all paths) expect(t *testing.T, want lab.Outcome) {
	t.Helper()
	timeout := lab.Patience
	if want == lab.Dropped {
		timeout = silence
	}
	all.expectWithin(t, timeout, want)
}

func (all paths) expectWithin(t *testing.T, timeout time.Duration, want lab.Outcome) {
	t.Helper()
	all.check(t, func(p path) error {
		got := p.outcome(timeout)
		if got != want {
			return fmt.Errorf("%s, want %s", got, want)
		}
		return nil
	})
}

// expectSource checks that each path is answered by a server that sees the given address as its client.
func (all paths) expectSource(t *testing.T, want lab.Addresses) {
	t.Helper()
	all.check(t, func(p path) error {
		reply, err := p.from.Probe(p.protocol, p.to, lab.Patience)
		if err == nil && reply.Source.Addr() != want.IP(p.family()) {
			return fmt.Errorf("%s saw %s, want %s", reply.Server, reply.Source, want.IP(p.family()))
		}
		return err
	})
}

// expectNoDelay checks that the first packet of a flow is enough. A datagram is sent only once. A SYN may be sent again
// because a busy machine stalled, but not for most of several connections that follow one another.
func (all paths) expectNoDelay(t *testing.T) {
	t.Helper()
	const connections = 5
	all.only(lab.UDP).expect(t, lab.Answered)
	for _, p := range all.only(lab.TCP) {
		delayed := 0
		for range connections {
			before := p.from.TCPCounter(t, "TCPSynRetrans")
			p.from.Ask(t, p.protocol, p.to)
			if p.from.TCPCounter(t, "TCPSynRetrans") > before {
				delayed++
			}
		}
		if delayed > connections/2 {
			t.Errorf("%s: %d of %d connections had to send their SYN again", p, delayed, connections)
		}
	}
}
