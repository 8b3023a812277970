package daemon

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

func TestEachLifeEndsInItsPhase(t *testing.T) {
	for events, want := range map[string]admin.Phase{
		"":                                 admin.Starting,
		"start":                            admin.Serving,
		"start stop":                       admin.Stopping,
		"start yield":                      admin.HandingOver,
		"start yield resume":               admin.Serving,
		"start yield resume reclaim":       admin.Serving,
		"start yield resume yield release": admin.Stopping,
		"start yield release stop idle":    "replaced",
		"yield resume":                     admin.Starting,
		"yield resume start":               admin.Serving,
		"yield release stop idle":          "replaced",
		"idle":                             "replaced",
	} {
		life := newLifecycle()
		for e := range strings.FieldsSeq(events) {
			if err := life.advance(event(e)); err != nil {
				t.Errorf("%q: %v", events, err)
			}
		}
		if got := life.read().phase(); got != want {
			t.Errorf("%q ends in %s, want %s", events, got, want)
		}
	}
}

// A daemon that has let go of its sockets must never write the node's state again.
func TestNothingLeadsBackFromTheEnd(t *testing.T) {
	for _, from := range []stage{released, stopping, replaced} {
		for _, e := range []event{onStart, onYield, onResume, onReclaim, onRelease} {
			life := &lifecycle{current: condition{stage: from}}
			if err := life.advance(e); err == nil || life.read().stage != from {
				t.Errorf("%s led from %s to %s", e, from, life.read().stage)
			}
		}
	}
}

func TestReadiness(t *testing.T) {
	for _, c := range []struct {
		condition
		synced bool
		want   string
	}{
		{condition{stage: serving}, true, "<nil>"},
		{condition{stage: yielding}, true, "<nil>"},
		{condition{stage: serving}, false, "the first full state is not in the kernel yet"},
		{condition{stage: starting, standby: "rules"}, true, "the first full state is not in the kernel yet"},
		{condition{stage: serving, standby: "rules"}, true, "rules"},
		{condition{stage: yielding, standby: "rules"}, true, "rules"},
		{condition{stage: reclaiming, outage: errors.New("no hooks")}, true, "no hooks"},
		{condition{stage: released}, true, "the daemon is stopping"},
		{condition{stage: replaced}, true, "the daemon is replaced"},
	} {
		if got := fmt.Sprint(c.ready(c.synced)); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

// Each letter is a second: sluice serves, or stands by for a kube-proxy that is up or down. In a second f, kube-proxy is
// down and a removal fails.
func TestRulesAreRemovedOnceForEachStopOfKubeProxy(t *testing.T) {
	for seconds, want := range map[string][]int{
		"uuuuuuuu":          nil,
		"uudduudd":          nil,
		"uddd":              {3},
		"sssssddddddddddd":  {14},
		"sssdddddduuuuuuu":  nil,
		"udddsdddddddddddd": {3},
		"udddsuddd":         {3, 8},
		"uddfddddddd":       {3, 6},
	} {
		began := time.Now()
		absence := kubeProxyAbsence{lastSeen: began}
		var got []int
		for second, letter := range seconds {
			runs := func() error { return map[rune]error{'u': errors.New("it runs")}[letter] }
			now := began.Add(time.Duration(second) * time.Second)
			if absence.isDue(letter != 's', runs, now) {
				got = append(got, second)
			}
			if letter == 'f' {
				absence.retry(now)
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: removed at %v, want %v", seconds, got, want)
		}
	}
}
