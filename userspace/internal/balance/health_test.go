package balance

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
)

func pod(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 244, 0, byte(i)}) }

// bystander has met no failure.
var bystander = pod(200)

func (p *Port) skippedBy(client netip.Addr, now time.Time) (count int) {
	for _, e := range p.Spec().Endpoints {
		if p.IsSkipped(e.Addr, client, now) {
			count++
		}
	}
	return count
}

func TestWhoSkipsAFailingEndpoint(t *testing.T) {
	for name, c := range map[string]struct {
		witnesses, served int
		everyone          bool
	}{
		"one client fails":                        {1, 1, false},
		"many clients that no endpoint serves":    {40, 0, false},
		"one of many is served by another":        {5, 1, false},
		"two clients that other endpoints answer": {2, 2, true},
	} {
		kernel := &fakeKernel{avoided: map[netip.AddrPort][]netip.Addr{}}
		port, bad := newPortOf(kernel, service(0, 1, 2, 3, 4)), endpoint(1)
		for i := range c.witnesses {
			for range failuresToSkip {
				port.Failed(bad, pod(i), Silence, epoch)
			}
			if i < c.served {
				port.Answered(endpoint(2), pod(i), epoch)
			}
		}
		last := pod(c.witnesses - 1)
		if !port.IsSkipped(bad, last, epoch) || !slices.Contains(kernel.avoided[bad], last) {
			t.Errorf("%s: a client that failed there does not skip it on both lanes", name)
		}
		relay, direct := port.IsSkipped(bad, bystander, epoch), slices.Contains(kernel.avoided[bad], netip.Addr{})
		if relay != c.everyone || direct != c.everyone {
			t.Errorf("%s: that others skip it is %t in the relay, and %t on the direct lane", name, relay, direct)
		}
	}
}

func TestAtMostHalfOfTheEndpointsAreSkippedForSilence(t *testing.T) {
	for fault, want := range map[Fault]int{Silence: 3, Refusal: 5} {
		port := newPort(service(0, 0, 1, 2, 3, 4, 5))
		for now := epoch; now.Before(epoch.Add(time.Minute)); now = now.Add(time.Second) {
			for i := range 5 * 2 * failuresToSkip {
				port.Failed(endpoint(i%5), pod(i%2), fault, now)
				port.Answered(endpoint(5), pod(i%2), now)
			}
			if witness, other := port.skippedBy(pod(0), now), port.skippedBy(bystander, now); witness != want ||
				other != want {
				t.Fatalf("fault %d: a witness skips %d of 6 and another client %d, want %d", fault, witness, other, want)
			}
		}
	}
}

func TestTheCapHoldsForEachClientWhateverOthersSkip(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 50 {
		port, now, most := newPort(service(0, 0, 1, 2, 3, 4, 5)), epoch, 0
		for range 300 {
			now = now.Add(time.Duration(random.IntN(300)) * time.Millisecond)
			who := pod(random.IntN(3))
			port.Pick(model.ClusterSet, who, nil, now)
			port.Failed(endpoint(random.IntN(5)), who, Silence, now)
			if random.IntN(20) == 0 {
				port.Answered(endpoint(5), who, now)
			}
			for i := range 4 {
				most = max(most, port.skippedBy(pod(i), now))
			}
		}
		if most != 3 {
			t.Fatalf("a client skipped at most %d of 6 silent endpoints, want 3", most)
		}
	}
}

func TestFailuresThatDoNotCount(t *testing.T) {
	port := newPort(service(0, 1, 2))
	now := epoch
	for range 10 {
		now = now.Add(memory + time.Second)
		port.Failed(endpoint(1), client, Silence, now)
	}
	if port.skippedBy(client, now) > 0 {
		t.Error("failures that lie minutes apart led to a skip")
	}
	port.registry.behind = func() bool { return true }
	port.strikeOut(endpoint(2), now)
	if port.skippedBy(client, now) > 0 {
		t.Error("a relay that is behind blamed an endpoint")
	}
}
