// Package transparency checks that neither a node nor a client can tell sluice from kube-proxy. To the node, a Service
// flow is the client's own packets and one conntrack DNAT. To the client, a handshake completes only if an endpoint
// completed it.
//
// The real kube-proxy is the control. A test that fails under it is wrong:
//
//	go test ./test/transparency -proxy=kube-proxy
package transparency

import (
	"errors"
	"flag"
	"sync"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// control is true when kube-proxy runs in place of sluice. Tests about sluice alone are then left out.
var control bool

func TestMain(m *testing.M) {
	flag.Func("proxy", "sluice (the default), or kube-proxy as the control", func(name string) error {
		if name != "sluice" && name != "kube-proxy" {
			return errors.New("want sluice or kube-proxy")
		}
		control = name == "kube-proxy"
		return nil
	})
	lab.Main(m)
}

// A setting is one way to run sluice.
type setting struct {
	name  string
	flags []string
}

var (
	defaults = setting{name: "defaults"}
	relay    = setting{"relay", []string{"--default-lane=relay"}}
	direct   = setting{"direct", []string{"--default-lane=direct"}}

	bothLanes = []setting{relay, direct}
	usual     = []setting{relay, direct, defaults}
)

// eachSetting runs a test in parallel for each setting, in a world whose proxy has not started. The control has no
// settings, and runs once.
func eachSetting(t *testing.T, settings []setting, test func(*testing.T, *world)) {
	t.Helper()
	if control {
		settings = []setting{{name: "kube-proxy"}}
	}
	for _, s := range settings {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			test(t, newWorld(t, lab.Options{}, s.flags...))
		})
	}
}

// A scenario shares its world with others, since starting a proxy costs more than most scenarios do. It takes away
// whatever could disturb them when it ends.
type scenario struct {
	name string
	run  func(*testing.T, *world)
}

// inTurn runs the scenarios one after another under each setting, so each has the whole node to itself.
func inTurn(t *testing.T, settings []setting, scenarios []scenario) {
	t.Helper()
	eachSetting(t, settings, func(t *testing.T, w *world) {
		w.start(t)
		for _, s := range scenarios {
			t.Run(s.name, func(t *testing.T) { s.run(t, w) })
		}
	})
}

// together runs the scenarios at the same time under each setting. It is for those that mostly wait, and whose rules
// match only their own pods. They do not count towards -parallel.
func together(t *testing.T, settings []setting, scenarios []scenario) {
	t.Helper()
	eachSetting(t, settings, func(t *testing.T, w *world) {
		w.start(t)
		var running sync.WaitGroup
		for _, s := range scenarios {
			running.Go(func() { t.Run(s.name, func(t *testing.T) { s.run(t, w) }) })
		}
		running.Wait()
	})
}
