package balance

import (
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

var (
	web    = model.ServiceName{Namespace: "default", Name: "web"}
	client = netip.MustParseAddr("10.244.0.2")
	epoch  = time.Unix(1e9, 0)
)

// fakeKernel has room for one pin, and writes down which clients are to avoid which endpoints.
type fakeKernel struct {
	contract.Algorithms
	pin     netip.AddrPort
	avoided map[netip.AddrPort][]netip.Addr
}

func (k *fakeKernel) Pinned(model.PortID, netip.Addr) (netip.AddrPort, bool) {
	return k.pin, k.pin.IsValid()
}

func (k *fakeKernel) Pin(_ model.PortID, _ netip.Addr, endpoint netip.AddrPort) error {
	k.pin = endpoint
	return nil
}

func (k *fakeKernel) Avoid(_ model.PortID, endpoint netip.AddrPort, client netip.Addr, _ time.Duration) {
	k.avoided[endpoint] = append(k.avoided[endpoint], client)
}

func endpoint(i int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, 1, byte(i)}), 8080)
}

// service has the given endpoints, of which the even ones are local.
func service(affinity time.Duration, endpoints ...int) *model.Service {
	port := model.Port{Key: model.PortKey{Service: web, Protocol: model.TCP, Family: model.IPv4}, Affinity: affinity}
	for _, i := range endpoints {
		port.Endpoints = append(port.Endpoints, model.Endpoint{
			Addr: endpoint(i), Ready: true, InCluster: true, InLocal: i%2 == 0,
		})
	}
	return &model.Service{Name: web, Ports: []model.Port{port}}
}

func newPort(s *model.Service) *Port {
	return newPortOf(&fakeKernel{avoided: map[netip.AddrPort][]netip.Addr{}}, s)
}

func newPortOf(kernel *fakeKernel, s *model.Service) *Port {
	registry := NewRegistry(kernel, func() bool { return false }, slog.New(slog.DiscardHandler))
	registry.Apply(s)
	return registry.Port(s.Ports[0].Key.ID())
}

func (p *Port) strikeOut(addr netip.AddrPort, now time.Time) {
	for range failuresToSkip {
		p.Failed(addr, client, Refusal, now)
	}
}

func (p *Port) tally(picks int, now time.Time) map[netip.AddrPort]int {
	counts := map[netip.AddrPort]int{}
	for range picks {
		choice, _ := p.Pick(model.ClusterSet, client, nil, now)
		counts[choice.Endpoint]++
	}
	return counts
}

func TestRetriesVisitEachMemberOnceAndTheSkippedLast(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		numbers := slices.Sorted(slices.Values(random.Perm(20)[:random.IntN(12)]))
		port, set := newPort(service(0, numbers...)), model.Set(random.IntN(2))
		var fit, skipped, tried []netip.AddrPort
		for _, member := range port.Spec().Members(set) {
			if random.IntN(3) == 0 {
				port.strikeOut(member, epoch)
				skipped = append(skipped, member)
			} else {
				fit = append(fit, member)
			}
		}
		for _, left := range [][]netip.AddrPort{fit, skipped} {
			for len(left) > 0 {
				choice, _ := port.Pick(set, client, tried, epoch)
				at := slices.Index(left, choice.Endpoint)
				if at < 0 || choice.Last != (len(left) == 1) {
					t.Fatalf("after %v came %+v, want one of %v", tried, choice, left)
				}
				tried, left = append(tried, choice.Endpoint), slices.Delete(left, at, at+1)
			}
		}
		if choice, found := port.Pick(set, client, tried, epoch); found {
			t.Fatalf("after all of %v came %+v", tried, choice)
		}
	}
}

func TestTheShareOfSkippedEndpointsIsSpreadEvenly(t *testing.T) {
	port := newPort(service(0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9))
	for i := range 8 {
		port.strikeOut(endpoint(i), epoch)
	}
	// The bounds are ten standard deviations out.
	counts := port.tally(10_000, epoch)
	if share := counts[endpoint(8)]; len(counts) != 2 || share < 4500 || share > 5500 {
		t.Errorf("the picks were %v", counts)
	}
}

func TestASkipDoublesWithEachFailedTrial(t *testing.T) {
	port, bad, now := newPort(service(0, 1, 2)), endpoint(1), epoch
	port.strikeOut(bad, now)
	for _, seconds := range []time.Duration{2, 4, 8, 16, 30, 30} {
		port.Failed(bad, client, Refusal, now) // a dial that was under way already
		now = now.Add(seconds * time.Second)
		if picks := port.tally(100, now.Add(-1))[bad]; picks != 0 {
			t.Fatalf("it got %d flows within a skip of %d s", picks, seconds)
		}
		if picks := port.tally(100, now)[bad]; picks != 1 {
			t.Fatalf("it got %d flows after a skip of %d s, want one trial", picks, seconds)
		}
		port.Failed(bad, client, Refusal, now)
	}
	port.Answered(bad, client, now)
	port.Failed(bad, client, Refusal, now)
	if picks := port.tally(100, now)[bad]; picks < 2 {
		t.Errorf("after an answer and one failure it got %d flows of 100", picks)
	}
}

func TestAnEndpointThatReturnsStartsAfresh(t *testing.T) {
	port := newPort(service(0, 1, 2))
	port.strikeOut(endpoint(1), epoch)
	port.registry.Apply(service(0, 2))
	port.strikeOut(endpoint(1), epoch)
	port.registry.Apply(service(0, 1, 2))
	if counts, departures := port.tally(100, epoch), port.registry.Departures(); len(counts) != 2 || departures != 1 {
		t.Errorf("the picks were %v, after %d departures", counts, departures)
	}
}

func TestAPinFollowsARetry(t *testing.T) {
	port := newPort(service(time.Hour, 1, 2, 3))
	first, _ := port.Pick(model.ClusterSet, client, nil, epoch)
	if counts := port.tally(100, epoch); counts[first.Endpoint] != 100 {
		t.Fatalf("pinned to %s, the client got %v", first.Endpoint, counts)
	}
	second, _ := port.Pick(model.ClusterSet, client, []netip.AddrPort{first.Endpoint}, epoch)
	if counts := port.tally(100, epoch); second.Endpoint == first.Endpoint || counts[second.Endpoint] != 100 {
		t.Errorf("after a retry on %s, the client got %v", second.Endpoint, counts)
	}
}

func TestAPinOutlastsOtherClientsFailures(t *testing.T) {
	kernel := &fakeKernel{pin: endpoint(1), avoided: map[netip.AddrPort][]netip.Addr{}}
	port := newPortOf(kernel, service(time.Hour, 1, 2))
	for i := range clientsToEject * failuresToSkip {
		port.Failed(endpoint(1), pod(10+i%clientsToEject), Refusal, epoch)
		port.Answered(endpoint(2), pod(10+i%clientsToEject), epoch)
	}
	choice, _ := port.Pick(model.ClusterSet, client, nil, epoch)
	if want := (Choice{Endpoint: endpoint(1), Pinned: true}); !port.IsSkipped(endpoint(1), client, epoch) || choice != want {
		t.Errorf("with its endpoint skipped by all, the client got %+v, want %+v", choice, want)
	}
}

func TestAPinHoldsOnlyWhileItsEndpointIsACandidate(t *testing.T) {
	var none netip.AddrPort
	for name, c := range map[string]struct {
		pin, skipped netip.AddrPort
		set          model.Set
		holds        bool
	}{
		"no pin":             {none, none, model.ClusterSet, false},
		"a member":           {endpoint(1), none, model.ClusterSet, true},
		"one that has left":  {endpoint(9), none, model.ClusterSet, false},
		"outside the set":    {endpoint(1), none, model.LocalSet, false},
		"skipped":            {endpoint(1), endpoint(1), model.ClusterSet, false},
		"skipped, but alone": {endpoint(2), endpoint(2), model.LocalSet, true},
	} {
		kernel := &fakeKernel{pin: c.pin, avoided: map[netip.AddrPort][]netip.Addr{}}
		port := newPortOf(kernel, service(time.Hour, 1, 2, 3))
		port.strikeOut(c.skipped, epoch)
		choice, _ := port.Pick(c.set, client, nil, epoch)
		if choice.Pinned != c.holds || (choice.Endpoint == c.pin) != c.holds || kernel.pin != choice.Endpoint {
			t.Errorf("%s: it picked %+v, and pinned %s", name, choice, kernel.pin)
		}
	}
}

func TestASlowHandshakeCountsAtOnceAndFades(t *testing.T) {
	const quick, slow = time.Millisecond, 800 * time.Millisecond
	port := newPort(service(0, 1))
	for _, step := range []struct {
		handshakes int
		took, want time.Duration
	}{{1, quick, quick}, {1, slow, slow}, {1, quick, 700 * time.Millisecond}, {60, quick, quick}} {
		for range step.handshakes {
			port.NoteHandshake(step.took)
		}
		if got := port.SlowHandshake(); got != step.want {
			t.Fatalf("after %d more of %s it allows %s, want %s", step.handshakes, step.took, got, step.want)
		}
	}
}

func TestADeletedServiceLeavesItsFlowsNoEndpoint(t *testing.T) {
	held := newPort(service(0, 1))
	held.registry.Apply(&model.Service{Name: web})
	for _, port := range []*Port{held, held.registry.Port(held.id)} {
		if choice, found := port.Pick(model.ClusterSet, client, nil, epoch); found {
			t.Errorf("it picked %+v", choice)
		}
	}
}
