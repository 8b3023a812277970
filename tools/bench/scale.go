package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/client-go/rest"

	"github.com/sluice-proxy/sluice/test/lab"
	"github.com/sluice-proxy/sluice/tools/bench/internal/results"
	"github.com/sluice-proxy/sluice/tools/internal/synthetic"
)

var scaleMeasures = []results.Measure{
	{Name: "cold start s", LowerIsBetter: true},
	{Name: "one change ms", LowerIsBetter: true},
	{Name: "daemon MiB", LowerIsBetter: true},
	{Name: "maps MiB", LowerIsBetter: true},
	{Name: "idle CPU %", LowerIsBetter: true},
}

func syntheticSet(services, endpoints int) synthetic.Set {
	return synthetic.Set{
		Namespace: "default", Services: services, Endpoints: endpoints, FirstIP: lab.ServiceNetwork.Nth(4096).IPv4,
	}
}

func measureScale(t lab.TB, r *results.Results) {
	noteVersions(t, r)
	if tables.MatchString("api-scale") {
		table := r.AddTable("api-scale", "10,000 Services with 2 endpoints each, from the API server", legacy,
			scaleMeasures...)
		// aim sets a target for each of the first measures, in their order.
		aim := func(against string, atLeast ...float64) {
			for i, measure := range scaleMeasures[:len(atLeast)] {
				r.Targets = append(r.Targets, results.Target{
					Title: "At 10,000 Services: " + measure.Name, Table: table.Name, Measure: measure.Name,
					Contender: sluice, Against: against, AtLeast: atLeast[i],
				})
			}
		}
		aim(legacy, 1.5, 10, 1.25)
		// A cold start may take 1.2 times as long as the rival's, and a change no longer.
		aim(contender{name: sluice, rival: true}.title(), 0.83, 1)
		memory := addMemoryTable(r)
		listing := r.AddTable("listing", "`sluice flows` with those 100,000 flows", "",
			results.Measure{Name: "seconds", LowerIsBetter: true})
		scoped(t, func(t lab.TB) { compareAtScale(t, table, memory, listing) })
	}
	if tables.MatchString("growth") {
		table := r.AddTable("growth", "sluice from manifests, by Services × endpoints", "", scaleMeasures...)
		sizes := [][2]int{{10, 2}, {10_000, 2}, {25_000, 2}, {50_000, 2}, {5000, 50}, {1, 5000}}
		for round := range *rounds {
			for _, size := range sizes {
				scoped(t, func(t lab.TB) { measureGrowth(t, table, round, syntheticSet(size[0], size[1])) })
			}
			slices.Reverse(sizes)
		}
	}
	if tables.MatchString("first-packets") {
		few, many := syntheticSet(10, 2), syntheticSet(50_000, 2)
		table := r.AddTable("first-packets", "New TCP connections in the direct lane, by Services × endpoints",
			sizeOf(few), results.Measure{Name: "connections/s"})
		r.Targets = append(r.Targets, results.Target{
			Title: "First packets at 50,000 Services", Table: table.Name, Contender: sizeOf(many), Against: sizeOf(few),
			AtLeast: 0.95,
		})
		for round := range *rounds {
			scoped(t, func(t lab.TB) { measureFirstPackets(t, table, round, few, many) })
			few, many = many, few
		}
	}
}

// kube-proxy's nftables mode is left out: at this size it can stall the kernel for minutes.
func compareAtScale(t lab.TB, table, memory, listing *results.Table) {
	a := newArena(t, withinNode, true)
	changing := a.newToggle(t)
	progress("scale: creating 10,000 Services")
	cluster, err := syntheticSet(10_000, 2).In(a.API.Kubeconfig(lab.AdminUser),
		func(config *rest.Config) { config.Dial = a.Node1.DialContext })
	lab.Must(t, err)
	lab.Must(t, cluster.Create(context.Background()))
	time.Sleep(5 * time.Second)
	for round := range *rounds {
		progress("scale: round %d of %d", round+1, *rounds)
		add := func(to *results.Table, contender string, s sample) {
			to.Add(results.Run{Contender: contender, Round: round, Values: s.named(to)})
		}
		for _, build := range builds(t, round) {
			launch := func(t lab.TB, flags ...string) *lab.Process {
				return a.Node1.Spawn(t, build.path, a.Node1.SluiceArgs(flags...)...)
			}
			scoped(t, func(t lab.TB) {
				add(table, build.name, measureDaemon(t, changing, func() *lab.Process { return launch(t) }))
			})
			a.removeSluice(t)
			scoped(t, func(t lab.TB) {
				daemon := launch(t, largestDefaultTable)
				changing.await(t, 20*time.Millisecond)
				a.makeManyFlows(t)
				add(memory, build.name, a.measureMemory(t, daemon))
				add(listing, build.name, a.timeListing(t, build.path))
			})
			a.removeSluice(t)
		}
		scoped(t, func(t lab.TB) {
			var daemon *lab.Process
			s := measureDaemon(t, changing, func() *lab.Process {
				daemon = a.Node1.LaunchKubeProxy(t, lab.IPTablesLegacy)
				return daemon
			})
			add(table, legacy, s)
			a.makeManyFlows(t)
			add(memory, legacy, a.measureMemory(t, daemon))
		})
		a.Node1.Exec(t, "sh", "-c", `for family in ip ip6; do for table in nat filter mangle; do
			printf '*%s\nCOMMIT\n' $table | ${family}tables-legacy-restore; done; done`)
	}
}

func (a *arena) removeSluice(t lab.TB) {
	if result := a.Node1.CLI(t, "cleanup"); result.Code != 0 {
		t.Fatalf("sluice cleanup: %s", result)
	}
}

type build struct{ name, path string }

// builds returns this sluice and any rival, which take turns to go first.
func builds(t lab.TB, round int) []build {
	all := []build{{sluice, lab.Binary(t)}}
	if rivalPath != "" {
		all = append(all, build{contender{name: sluice, rival: true}.title(), rivalPath})
	}
	if round%2 == 1 {
		slices.Reverse(all)
	}
	return all
}

func sizeOf(set synthetic.Set) string { return fmt.Sprintf("%d × %d", set.Services, set.Endpoints) }

func newArenaWith(t lab.TB, set synthetic.Set) *arena {
	a := newArena(t, withinNode, false)
	file, err := os.Create(filepath.Join(a.Manifests, "synthetic.json"))
	lab.Must(t, err)
	lab.Must(t, set.Write(file))
	lab.Must(t, file.Close())
	return a
}

func measureGrowth(t lab.TB, table *results.Table, round int, set synthetic.Set) {
	progress("scale: round %d of %d: %s", round+1, *rounds, sizeOf(set))
	a := newArenaWith(t, set)
	s := measureDaemon(t, a.newToggle(t), func() *lab.Process { return a.Node1.LaunchSluice(t).Process })
	table.Add(results.Run{Contender: sizeOf(set), Round: round, Values: s.named(table)})
}

func measureFirstPackets(t lab.TB, table *results.Table, round int, sets ...synthetic.Set) {
	progress("scale: round %d of %d: first packets", round+1, *rounds)
	var loads []*load
	for _, set := range sets {
		a := newArenaWith(t, set)
		a.Node1.StartSluice(t, "--default-lane=direct")
		loads = append(loads, &load{
			arena: a, command: newConnections.command(a.services[httpPort].ClusterIP(lab.IPv4), 2**seconds*len(sets)),
		})
	}
	takeTurns(t, loads)
	for i, l := range loads {
		rate := newConnections.read(t, l.result(t)).values[0] / l.share
		table.Add(results.Run{
			Contender: sizeOf(sets[i]), Round: round, Values: sample{values: []float64{rate}}.named(table),
		})
	}
}

// toggle is a Service whose one endpoint changes between two pods, each time by one write.
type toggle struct {
	*arena
	service *lab.Service
	servers [2]*lab.Server
}

func (a *arena) newToggle(t lab.TB) *toggle {
	g := &toggle{arena: a, service: a.Service("toggle")}
	for i := range g.servers {
		g.servers[i] = a.Node1.AddPod(t, fmt.Sprint("toggle-", i)).Serve(t, echoPort)
	}
	a.Apply(t, g.service)
	g.flip(t)
	return g
}

func (g *toggle) flip(t lab.TB) {
	slices.Reverse(g.servers[:])
	g.Apply(t, g.service.SetEndpoints(g.servers[0]).Slices()[0])
}

// await returns once a new UDP flow is answered by the present endpoint.
func (g *toggle) await(t lab.TB, timeout time.Duration) {
	to, want := g.service.ClusterIP(lab.IPv4), g.servers[0].Host.Name()
	for began := time.Now(); time.Since(began) < time.Minute; time.Sleep(timeout / 20) {
		if reply, err := g.client.Probe(lab.UDP, to, timeout); err == nil && reply.Server == want {
			return
		}
	}
	t.Fatalf("%s never answered %s", want, to)
}

// measureDaemon returns the values of scaleMeasures.
func measureDaemon(t lab.TB, g *toggle, launch func() *lab.Process) sample {
	const changes, idle = 5, 6 * time.Second
	began := time.Now()
	daemon := launch()
	g.await(t, 20*time.Millisecond)
	coldStart := time.Since(began)

	var latencies []time.Duration
	for range changes {
		time.Sleep(1500 * time.Millisecond) // kube-proxy syncs at most once a second
		began := time.Now()
		g.flip(t)
		g.await(t, 10*time.Millisecond)
		latencies = append(latencies, time.Since(began))
	}
	slices.Sort(latencies)

	busy := cpuTime(t, daemon)
	time.Sleep(idle)
	return sample{values: []float64{
		coldStart.Seconds(), latencies[changes/2].Seconds() * 1000, float64(daemon.Memory(t)) / mebibyte,
		mapMemory(t, daemon) / mebibyte, 100 * (cpuTime(t, daemon) - busy).Seconds() / idle.Seconds(),
	}}
}

func cpuTime(t lab.TB, p *lab.Process) (total time.Duration) {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", p.PID()))
	lab.Must(t, err)
	for _, thread := range threads {
		total += time.Duration(sumFields(readFields(t, thread), 0))
	}
	return total
}
