package translate

import (
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"testing"
	"unique"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

func podAddr(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 244, 1, byte(n)}) }

func sliceOf(endpoints ...object.Endpoint) *object.Slice {
	return &object.Slice{
		Family: model.IPv4, Ports: []object.SlicePort{{Protocol: model.TCP, Port: 8080}}, Endpoints: endpoints,
	}
}

func portOf(view *View, lane string, from ...*object.Slice) model.Port {
	service := &object.Service{
		ClusterIPs: []netip.Addr{netip.MustParseAddr("10.96.0.1")},
		Ports:      []object.ServicePort{{Protocol: model.TCP, Port: 80}}, Lane: lane,
	}
	return view.Service(model.ServiceName{Name: "web"}, service, from).Ports[0]
}

func randomEndpoints(random *rand.Rand) (endpoints []object.Endpoint) {
	toss, hinted := func() bool { return random.IntN(2) == 0 }, random.IntN(3)
	for n := range random.IntN(6) {
		e := object.Endpoint{
			Addr: podAddr(n), Runs: object.Place(random.IntN(3)), Ready: toss(), Serving: toss(), Terminating: toss(),
		}
		if hinted > 0 {
			e.ForZones = []unique.Handle[string]{unique.Make([]string{"here", "there"}[random.IntN(2)])}
		}
		if hinted > 1 {
			e.ForNodes = object.Place(random.IntN(3))
		}
		endpoints = append(endpoints, e)
	}
	return endpoints
}

func TestTheSetsKeepTheirPromises(t *testing.T) {
	random, view := rand.New(rand.NewPCG(1, 2)), NewView(&Settings{}, Surroundings{Node: &object.Node{Zone: "here"}})
	usable := func(e model.Endpoint) bool { return e.Ready || e.Serving && e.Terminating }
	for range 5000 {
		port := portOf(view, "", sliceOf(randomEndpoints(random)...))
		exists := func(test func(model.Endpoint) bool) bool { return slices.ContainsFunc(port.Endpoints, test) }
		anyReady, readyHere := exists(func(e model.Endpoint) bool { return e.Ready }),
			exists(func(e model.Endpoint) bool { return e.Ready && e.OnNode })
		for promise, broken := range map[string]bool{
			"hints never empty the cluster set": exists(usable) && len(port.Members(model.ClusterSet)) == 0,
			"only usable endpoints serve": exists(func(e model.Endpoint) bool {
				return (e.InCluster || e.InLocal) && !usable(e)
			}),
			"the unready are a last resort": exists(func(e model.Endpoint) bool {
				return !e.Ready && (e.InCluster && anyReady || e.InLocal && readyHere)
			}),
			"the local set is on the node": exists(func(e model.Endpoint) bool { return e.InLocal && !e.OnNode }),
			"hints do not narrow the local set": exists(func(e model.Endpoint) bool {
				return e.Ready && e.OnNode && !e.InLocal
			}),
			"a terminating local one is not idle": !readyHere && exists(func(e model.Endpoint) bool {
				return usable(e) && e.OnNode && !e.InLocal
			}),
		} {
			if broken {
				t.Fatalf("%s: %+v", promise, port.Endpoints)
			}
		}
	}
}

func TestHowEndpointsAreSlicedMakesNoDifference(t *testing.T) {
	random, view := rand.New(rand.NewPCG(3, 4)), NewView(&Settings{}, Surroundings{Node: &object.Node{Zone: "here"}})
	for range 2000 {
		endpoints := randomEndpoints(random)
		want := portOf(view, "", sliceOf(endpoints...))
		repeated := slices.Concat(endpoints, endpoints[:random.IntN(len(endpoints)+1)])
		random.Shuffle(len(repeated), reflect.Swapper(repeated))
		cut := random.IntN(len(repeated) + 1)
		if got := portOf(view, "", sliceOf(repeated[:cut]...), sliceOf(repeated[cut:]...)); !reflect.DeepEqual(got, want) {
			t.Fatalf("got %+v\nwant %+v", got, want)
		}
	}
}

func TestWhatOutranksWhatInTheChoiceOfLane(t *testing.T) {
	for name, c := range map[string]struct {
		flag       LaneChoice
		annotation string
		around     Surroundings
		lane       model.Lane
		reason     model.LaneReason
		adaptive   bool
	}{
		"nothing said":                 {AutoLane, "", Surroundings{}, model.Relay, model.ReasonDefault, true},
		"the relay by the flag":        {RelayLane, "", Surroundings{}, model.Relay, model.ReasonDefault, false},
		"the annotation over auto":     {AutoLane, "relay", Surroundings{}, model.Relay, model.ReasonAnnotation, false},
		"the annotation over the flag": {DirectLane, "relay", Surroundings{}, model.Relay, model.ReasonAnnotation, false},
		"a wrong annotation":           {DirectLane, "Relay", Surroundings{}, model.Direct, model.ReasonDefault, false},
		"the node over the annotation": {
			RelayLane, "relay", Surroundings{Node: &object.Node{Lane: "direct"}}, model.Direct, model.ReasonNode, false,
		},
	} {
		port := portOf(NewView(&Settings{DefaultLane: c.flag}, c.around), c.annotation, sliceOf())
		if port.Lane != c.lane || port.LaneReason != c.reason || port.Adaptive != c.adaptive {
			t.Errorf("%s: %s for %s, adaptive %t; want %s for %s, %t", name, port.Lane, port.LaneReason, port.Adaptive,
				c.lane, c.reason, c.adaptive)
		}
	}
}

func TestAnEndpointIsElsewhereOnlyIfItsSliceSaysSo(t *testing.T) {
	view := NewView(&Settings{}, Surroundings{})
	for place, want := range map[object.Place]bool{object.Unstated: false, object.Here: false, object.Elsewhere: true} {
		port := portOf(view, "", sliceOf(object.Endpoint{Addr: podAddr(1), Runs: place}))
		if got := port.Endpoints[0].Elsewhere; got != want {
			t.Errorf("place %d: Elsewhere is %t, want %t", place, got, want)
		}
	}
}
