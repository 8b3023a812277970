package compat

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

type upgrade struct {
	name string
	how  succession
	// flags are given to the release and to its successor.
	flags []string
	// carrier is where the release has the flows of the relay lane once they have lived a while.
	carrier string
}

func TestAnUpgradeLosesNothing(t *testing.T) {
	t.Parallel()
	for _, u := range []upgrade{
		{"takeover", byTakeover, nil, "handoff"},
		{"takeover with every connection in Go", byTakeover, []string{"--handoff=false"}, "relay"},
		{"SIGTERM", afterSIGTERM, nil, "handoff"},
		{"SIGTERM hands off what is in Go", afterSIGTERM, []string{"--handoff-after=1m"}, "relay"},
		{"SIGKILL", afterSIGKILL, nil, "handoff"},
	} {
		t.Run(u.name, func(t *testing.T) {
			t.Parallel()
			u.run(t)
		})
	}
}

func (u upgrade) run(t *testing.T) {
	s := newSite(t)
	web, moving := s.addPair(t, "web"), s.addPair(t, "moving")
	sticky := s.addPair(t, "sticky", func(service *lab.Service) { service.WithAffinity(3600) })
	// No UDP flow may expire by itself, however slow the machine is.
	patient := "--udp-idle-timeout=1h"
	flags := append([]string{patient}, u.flags...)
	daemon := released.start(t, s.Node1, flags...)

	kept, moved := u.openInRelease(t, s, web), u.openInRelease(t, s, moving)
	pins := open(t, where(sticky.paths, func(p path) bool { return !p.localhost() }))

	// Only a takeover promises to keep a connection that has just begun.
	var dialed []path
	if u.how == byTakeover {
		dialed = web.paths
	}
	counted := s.Node1.Metrics(t)
	underLoad(t, kept, dialed, func() { daemon = u.how.replace(t, daemon, today, flags...) })
	s.expectCountersKept(t, counted)
	s.expectInherited(t, slices.Concat(kept, moved), pins)
	s.expectRelayed(t, web.paths)
	s.replaceEndpoints(t, moving, moved)

	// The next daemon gets the release's flows at second hand, along with some that began under today's.
	kept = append(kept, open(t, web.paths)...)
	underLoad(t, kept, web.paths, func() { byTakeover.replace(t, daemon, today, patient) })
	s.expectInherited(t, kept, pins)
	s.expectRelayed(t, web.paths)
	s.replaceEndpoints(t, web, kept)
}

// openInRelease opens a flow on each path and waits until it has its lasting carrier. Then it adds UDP flows
// that are too young to be handed off.
func (u upgrade) openInRelease(t *testing.T, s *site, p pair) []flow {
	t.Helper()
	// A flow to a localhost NodePort needs a daemon at all times.
	paths := where(p.paths, func(p path) bool { return u.how == byTakeover || !p.localhost() })
	flows := open(t, paths)
	lab.Eventually(t, "the release to settle its flows", func() error {
		expectUnchanged(t, flows)
		table := listFlows(t, released, s.Node1)
		for _, f := range flows {
			want := u.carrier
			if f.localhost() {
				want = "relay"
			} else if !f.relayed() {
				want = "direct"
			}
			if entry := f.entryIn(table); entry.Carrier != want {
				return fmt.Errorf("%s is listed as %+v, want the carrier %s", f, entry, want)
			}
		}
		return nil
	})
	return append(flows, open(t, where(paths, func(p path) bool { return p.protocol == lab.UDP && p.relayed() }))...)
}

func listFlows(t *testing.T, b build, node *lab.Node) []lab.Flow {
	t.Helper()
	var report struct{ Flows []lab.Flow }
	lab.Must(t, json.Unmarshal(b.report(t, node, "flows"), &report))
	return report.Flows
}

// entryIn returns the zero value if the table lacks the flow.
func (f flow) entryIn(table []lab.Flow) lab.Flow {
	client, frontend := f.conn.Source().String(), f.to.String()
	for _, entry := range table {
		if entry.Protocol == string(f.protocol) && entry.Client == client && entry.Frontend == frontend {
			return entry
		}
	}
	return lab.Flow{}
}

// expectUnchanged ends the test unless each flow still reaches its endpoint, which sees the same source as before.
func expectUnchanged(t *testing.T, flows []flow) {
	t.Helper()
	// Lost flows wait out their timeouts side by side.
	var asking sync.WaitGroup
	for _, f := range flows {
		asking.Go(func() {
			reply, err := f.conn.Ask()
			if err != nil || reply != f.reply {
				t.Errorf("%s gave %+v, %v; want %+v", f, reply, err, f.reply)
			}
		})
	}
	asking.Wait()
	if t.Failed() {
		t.FailNow()
	}
}

// expectInherited checks that the flows work and are listed, and that new flows go where the pinned ones went.
func (s *site) expectInherited(t *testing.T, flows, pins []flow) {
	t.Helper()
	expectUnchanged(t, flows)
	table := listFlows(t, today, s.Node1)
	for _, f := range flows {
		entry, service := f.entryIn(table), "default/"+f.service.Name+":"+strings.ToLower(string(f.protocol))
		if entry.Service != service || entry.Endpoint != f.reply.Local.String() {
			t.Errorf("%s is listed as %+v, want %s and the endpoint %s", f, entry, service, f.reply.Local)
		}
	}
	for _, pin := range pins {
		if reply := pin.from.Ask(t, pin.protocol, pin.to); reply.Server != pin.reply.Server {
			t.Errorf("%s reached %s, but was pinned to %s", pin, reply.Server, pin.reply.Server)
		}
	}
}

// expectCountersKept checks that the counters which live in the kernel have not started again from zero.
func (s *site) expectCountersKept(t *testing.T, before lab.Metrics) {
	t.Helper()
	after := s.Node1.Metrics(t)
	for _, lane := range []string{"lane=relay", "lane=direct"} {
		then, now := before.Sum("sluice_flows_total", lane), after.Sum("sluice_flows_total", lane)
		if then == 0 || now < then {
			t.Errorf("the count of flows with %s went from %v to %v", lane, then, now)
		}
	}
}

// underLoad calls change while bytes stream over the open connections, and new connections are made on the paths.
// Any failure of either fails the test.
func underLoad(t *testing.T, flows []flow, paths []path, change func()) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 8*lab.Patience)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	repeat := func(step func(round int) (path, error)) {
		running.Go(func() {
			for round := 0; ctx.Err() == nil; round++ {
				p, err := step(round)
				if err != nil {
					t.Errorf("%s, while the daemon was replaced: %v", p, err)
					return
				}
				time.Sleep(5 * time.Millisecond)
			}
		})
	}

	connections := where(flows, func(f flow) bool { return f.protocol == lab.TCP })
	repeat(func(round int) (path, error) {
		f := connections[round%len(connections)]
		return f.path, f.conn.Stream(uint64(round), 4000)
	})
	// Each client dials by itself, so that one that has to wait does not hide the moment from the others.
	byClient := map[*lab.Host][]path{}
	for _, p := range where(paths, func(p path) bool { return p.protocol == lab.TCP }) {
		byClient[p.from] = append(byClient[p.from], p)
	}
	for _, own := range byClient {
		repeat(func(round int) (path, error) {
			p := own[round%len(own)]
			_, err := p.from.Probe(p.protocol, p.to, lab.Patience)
			if err != nil {
				return p, fmt.Errorf("a new connection: %w", err)
			}
			return p, nil
		})
	}
	change()
}
