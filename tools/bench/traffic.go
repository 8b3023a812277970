package main

import (
	"math/rand/v2"
	"os"
	"slices"

	"github.com/sluice-proxy/sluice/test/lab"
	"github.com/sluice-proxy/sluice/tools/bench/internal/results"
)

var cpuMeasure = results.Measure{Name: "CPU µs/op", LowerIsBetter: true}

var otherTraffic = workload{
	name: "other-traffic", title: "TCP round trips that are for no Service, 32 connections", measures: roundTrips,
	tool: wrk(32),
}

// round is one pass through the tables, by contenders that are all up at once.
type round struct {
	number   int
	tables   map[string]*results.Table
	entrants []*entrant
}

func measureTraffic(t lab.TB, r *results.Results) {
	all := addTrafficTables(r)
	noteVersions(t, r)
	order := choose(contenders)
	playRounds(t, r, order, func(t lab.TB, number int) { newRound(t, number, all, withinNode, order).play(t) })
}

// playRounds shuffles the order between rounds, since what a contender leaves the kernel to tidy up falls to the next.
func playRounds(t lab.TB, r *results.Results, order []contender, play func(t lab.TB, number int)) {
	for _, c := range order {
		r.Commands[c.title()] = c.command()
	}
	shuffle := rand.New(rand.NewPCG(1, 0))
	for number := range *rounds {
		scoped(t, func(t lab.TB) { play(t, number) })
		shuffle.Shuffle(len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
	}
}

func addTrafficTables(r *results.Results) map[string]*results.Table {
	all := map[string]*results.Table{}
	add := func(name, title, baseline string, measures ...results.Measure) {
		if tables.MatchString(name) {
			all[name] = r.AddTable(name, title, baseline, measures...)
		}
	}
	for _, w := range workloads {
		add(w.name, w.title, nftables, append(w.measures, cpuMeasure)...)
	}
	add(otherTraffic.name, otherTraffic.title, noProxy, append(otherTraffic.measures, cpuMeasure)...)
	add("connect-time", "The time that connect() takes on an idle node", "",
		results.Measure{Name: "p50 µs", LowerIsBetter: true}, results.Measure{Name: "p99 µs", LowerIsBetter: true})
	add("idle", "Memory for each idle connection", "", results.Measure{Name: "proxy bytes", LowerIsBetter: true},
		results.Measure{Name: "kernel bytes, peers included", LowerIsBetter: true})
	add("disruption", "Failed requests of 300", "", results.Measure{Name: "rolling update", LowerIsBetter: true},
		results.Measure{Name: "node's death", LowerIsBetter: true})

	target := func(title, table, contender, against string, atLeast float64) {
		r.Targets = append(r.Targets, results.Target{
			Title: title, Table: table, Contender: contender, Against: against, AtLeast: atLeast,
		})
	}
	for _, w := range workloads {
		target(w.title, w.name, sluice, nftables, w.target)
		target(w.title, w.name, sluiceDirect, nftables, w.target)
		if !w.udp && !w.short {
			target(w.title, w.name, sluiceInGo, haproxy, 0.95)
		}
	}
	target("New TCP connections through Go", "connections", sluiceRelay, haproxy, 0.85)
	target("Traffic for no Service", "other-traffic", sluice, noProxy, 0.98)
	r.Overview = results.Overview{
		Tables:     []string{"round-trips-1", "round-trips-32", "bulk", "udp-round-trips", "udp-packets", "connections"},
		Contenders: []string{nftables, sluice, sluiceDirect, haproxy},
	}
	return all
}

func noteVersions(t lab.TB, r *results.Results) {
	for program, flag := range map[string]string{"kube-proxy": "--version", "haproxy": "-v", "wrk": "-v",
		"iperf3": "-v", "sockperf": "--version", "coredns": "-version"} {
		printed, _ := lab.Command(t, program, flag).CombinedOutput() // some exit with an error after printing it
		r.Machine.NoteVersion(program, string(printed))
	}
}

func newRound(t lab.TB, number int, tables map[string]*results.Table, way path, order []contender) *round {
	r := &round{number: number, tables: tables}
	r.progress("starting the contenders")
	for _, c := range order {
		r.entrants = append(r.entrants, c.enter(t, way))
	}
	return r
}

func (r *round) play(t lab.TB) {
	r.measureConnectTime(t)
	r.measureIdle()
	r.race(t, otherTraffic, r.among(noProxy, sluice, nftables), func(_ lab.TB, e *entrant, seconds int) []string {
		return otherTraffic.command(e.server.At(lab.IPv4, httpPort), seconds)
	})
	r.raceWorkloads(t)
	r.measureDisruption()
}

func (r *round) raceWorkloads(t lab.TB) {
	for _, w := range workloads {
		// The relay lane differs from the default only in new connections, and --handoff=false only in lasting flows.
		able := slices.DeleteFunc(slices.Clone(r.entrants), func(e *entrant) bool {
			return w.udp && e.name == haproxy || e.name == sluiceRelay && !w.short || e.name == sluiceInGo && w.short
		})
		r.race(t, w, able, func(t lab.TB, e *entrant, seconds int) (command []string) {
			if w.oneCPU {
				command = e.onOneCPU(t, w.port)
			}
			return append(command, w.command(e.address(w.port), seconds)...)
		})
	}
}

func (r *round) progress(what string) {
	progress("round %d of %d: %s", r.number+1, *rounds, what)
}

func (r *round) wants(table string) bool { return r.tables[table] != nil }

// among returns the entrants of those names, from either build.
func (r *round) among(names ...string) []*entrant {
	return slices.DeleteFunc(slices.Clone(r.entrants), func(e *entrant) bool { return !slices.Contains(names, e.name) })
}

// race has the entrants run a workload in turns, and adds the runs to its table if that was asked for.
func (r *round) race(t lab.TB, w workload, entrants []*entrant, command func(t lab.TB, e *entrant, seconds int) []string) {
	if !r.wants(w.name) || len(entrants) == 0 {
		return
	}
	r.progress(r.tables[w.name].Title)
	scoped(t, func(t lab.TB) {
		loads, before := make([]*load, len(entrants)), make([]carried, len(entrants))
		for i, e := range entrants {
			loads[i], before[i] = &load{arena: e.arena, command: command(t, e, *seconds*len(entrants))}, e.carried(t)
		}
		takeTurns(t, loads)
		for i, e := range entrants {
			run := r.attempt(w.name, e, func(t lab.TB) sample {
				s := w.read(t, loads[i].result(t))
				s.values = []float64{s.values[0] / loads[i].share}
				// Waiting for a turn would count as latency, so that takes a run of its own.
				if len(r.tables[w.name].Measures) > 2 && !*ratesOnly {
					s.values = append(s.values, w.read(t, e.run(t, command(t, e, 1))).values[1:]...)
				}
				return s
			}, loads[i].busy)
			e.carried(t).since(before[i]).judge(&run, e.carrierOf(w))
			r.tables[w.name].Add(run)
		}
	})
}

// attempt turns a failure of the work into a run that does not count.
func (r *round) attempt(table string, e *entrant, work func(lab.TB) sample, busy float64) results.Run {
	run := results.Run{Contender: e.title(), Round: r.number}
	var s sample
	if err := lab.Run(os.Stderr, func(t lab.TB) { s = work(t) }); err != nil {
		run.Fault = err.Error()
	} else {
		run.Values = s.named(r.tables[table])
		if s.operations > 0 {
			run.Values[cpuMeasure.Name] = busy / s.operations
		}
	}
	return run
}
