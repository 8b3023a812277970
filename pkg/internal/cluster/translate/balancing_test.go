package translate

import (
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

func TestBalancingAnnotations(t *testing.T) {
	const fallback = model.LeastConnection
	for _, c := range []struct {
		texts object.Balancing
		want  model.Balancing
		fault string
	}{
		{object.Balancing{}, model.Balancing{Algorithm: fallback}, ""},
		{object.Balancing{Algorithm: "random"}, model.Balancing{}, ""},
		{object.Balancing{Algorithm: " Round-Robin\n"}, model.Balancing{Algorithm: model.RoundRobin}, ""},
		{object.Balancing{Algorithm: "mh", Proxy: "V2"}, model.Balancing{Algorithm: model.SourceHash, Proxy: 2}, ""},
		{
			object.Balancing{Algorithm: "sh", SlowStart: "1m30s", Hold: "0s"},
			model.Balancing{Algorithm: model.SourceHash, SlowStart: 90 * time.Second}, "",
		},
		{
			object.Balancing{Algorithm: "sed", Hold: "10m"},
			model.Balancing{Algorithm: fallback, Hold: 10 * time.Minute}, `"sed", not random,`,
		},
		{object.Balancing{Hold: "10m1s", Proxy: "v1"}, model.Balancing{Algorithm: fallback, Proxy: 1}, "from 0s to 10m"},
		{object.Balancing{SlowStart: "-1s"}, model.Balancing{Algorithm: fallback}, "from 0s to 60m"},
		{object.Balancing{Proxy: "true"}, model.Balancing{Algorithm: fallback}, "not v1 or v2"},
	} {
		if got, _ := readBalancing(&c.texts, fallback); got != c.want {
			t.Errorf("%+v gives %+v, want %+v", c.texts, got, c.want)
		}
		err := CheckBalancing(&object.Service{Balancing: &c.texts}, nil)
		if (err == nil) != (c.fault == "") || err != nil && !strings.Contains(err.Error(), c.fault) {
			t.Errorf("%+v has the fault %v, want %q", c.texts, err, c.fault)
		}
	}
}

func TestAStatedWeightWinsAmongCopiesOfAnEndpoint(t *testing.T) {
	selected := sliceOf(object.Endpoint{Addr: podAddr(1), Ready: true, Serving: true, Runs: object.Here})
	canary := sliceOf(object.Endpoint{Addr: podAddr(1), Ready: true, Serving: true})
	canary.Weight = "5"
	for _, from := range [][]*object.Slice{{selected, canary}, {canary, selected}} {
		got := portOf(NewView(&Settings{}, Surroundings{}), "", from...).Endpoints
		if len(got) != 1 || got[0].Weight != 5 || !got[0].OnNode {
			t.Errorf("the endpoints are %+v, want one on this node with weight 5", got)
		}
	}
}

func FuzzBalancingAnnotations(f *testing.F) {
	for _, seed := range []string{"rr", "30s", "v2", "65535", "65536", "\x1b[2J", strings.Repeat("9", 300)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		texts := &object.Balancing{Algorithm: text, SlowStart: text, Hold: text, Proxy: text}
		got, _ := readBalancing(texts, model.Random)
		if got.Algorithm > model.SourceHash || got.Proxy > 2 || min(got.Hold, got.SlowStart) < 0 ||
			got.Hold > longestHold || got.SlowStart > longestSlowStart {
			t.Fatalf("%q gives %+v", text, got)
		}
		// No text suits every annotation.
		err := CheckBalancing(&object.Service{Balancing: texts}, []*object.Slice{{Name: "web", Weight: text}})
		if (err == nil) != (strings.TrimSpace(text) == "") {
			t.Fatalf("%q has the fault %v", text, err)
		}
		if err != nil && (len(err.Error()) > 3000 || strings.ContainsFunc(err.Error(), unicode.IsControl)) {
			t.Fatalf("the message is not fit to print: %q", err)
		}
	})
}
