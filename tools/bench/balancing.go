package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/test/lab"
	"github.com/sluice-proxy/sluice/tools/bench/internal/results"
)

func measureBalancing(t lab.TB, r *results.Results) {
	noteVersions(t, r)
	lower := func(names ...string) (measures []results.Measure) {
		for _, name := range names {
			measures = append(measures, results.Measure{Name: name, LowerIsBetter: true})
		}
		return measures
	}
	const slowTitle = "One slow endpoint of four, under least-connection"
	all := map[string]*results.Table{
		"slow-endpoint": r.AddTable("slow-endpoint", slowTitle, nftables, lower("p99 ms", "p90 ms", "p50 ms")...),
		"restart": r.AddTable("restart", "A single replica restarts, under hold", "",
			lower("failed requests of 300", "ms from the new slice to the last held answer")...),
	}
	r.Targets = append(r.Targets, results.Target{
		Title: slowTitle + ": p99", Table: "slow-endpoint", Contender: sluice, Against: nftables, AtLeast: 3,
	})
	order := choose(slices.DeleteFunc(slices.Clone(contenders), func(c contender) bool {
		return c.name != nftables && c.name != sluice && c.name != sluiceDirect
	}))
	// The first release has neither feature.
	order = slices.DeleteFunc(order, func(c contender) bool { return c.rival })
	playRounds(t, r, order, func(t lab.TB, number int) {
		round := &round{number: number, tables: all}
		for _, c := range order {
			scoped(t, func(t lab.TB) {
				e := &entrant{contender: c, arena: newArena(t, withinNode, true)}
				e.proxy = c.start(t, e.arena, e.Node1)
				round.measureAlone("slow-endpoint", []*entrant{e}, meetSlowEndpoint)
				round.measureAlone("restart", []*entrant{e}, restartReplica)
			})
		}
	})
}

// meetSlowEndpoint sends requests at random times to four pods that serve one at a time. An even
// share keeps the slow pod 80% busy, and the others 8%.
func meetSlowEndpoint(t lab.TB, e *entrant) sample {
	const requests, perSecond = 2000, 320
	app := e.Service("app")
	app.Annotations["sluice/lb-algorithm"] = "least-connection"
	for i, takes := range []time.Duration{10 * time.Millisecond, time.Millisecond, time.Millisecond, time.Millisecond} {
		var busy sync.Mutex
		app.Endpoints = append(app.Endpoints, e.Node1.AddPod(t, fmt.Sprint("app-", i)).Handle(t, 8080, func(*net.TCPConn) {
			busy.Lock()
			defer busy.Unlock()
			time.Sleep(takes)
		}))
	}
	e.Apply(t, app)
	to := app.ClusterIP(lab.IPv4)
	lab.Eventually(t, "the Service", func() error { return e.awaitClose(to) })

	took, arrivals, due := make([]float64, requests), rand.New(rand.NewPCG(1, 0)), time.Now()
	var clients errgroup.Group
	for i := range took {
		due = due.Add(time.Duration(arrivals.ExpFloat64() * float64(time.Second) / perSecond))
		time.Sleep(time.Until(due))
		clients.Go(func() error {
			defer func(began time.Time) { took[i] = time.Since(began).Seconds() * 1000 }(time.Now())
			return e.awaitClose(to)
		})
	}
	lab.Must(t, clients.Wait())
	slices.Sort(took)
	return sample{values: []float64{took[requests*99/100], took[requests*90/100], took[requests/2]}}
}

// awaitClose makes a request whose whole answer is the server's close.
func (a *arena) awaitClose(to netip.AddrPort) error {
	const patience = 5 * time.Second
	conn, err := a.client.Dial(lab.TCP, to, patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	_, err = io.ReadAll(conn)
	return err
}

// restartReplica stops a pod, empties its slice a moment later, and lists a new pod after a second.
func restartReplica(t lab.TB, e *entrant) sample {
	old, fresh := e.Node1.AddPod(t, "single-0").Serve(t, 8080), e.Node1.AddPod(t, "single-1").Serve(t, 8080)
	single := e.Service("single", old)
	single.Annotations["sluice/hold"] = "30s"
	e.Apply(t, single)
	to := single.ClusterIP(lab.IPv4)
	e.client.Await(t, lab.TCP, to)

	var waited time.Duration
	failed := e.failures(to, func() {
		time.Sleep(500 * time.Millisecond)
		old.StopListening()
		time.Sleep(200 * time.Millisecond)
		e.Apply(t, single.SetEndpoints())
		time.Sleep(900 * time.Millisecond)
		// This one is at the end of the queue.
		var last errgroup.Group
		last.Go(func() error {
			_, err := e.client.Probe(lab.TCP, to, 2*time.Second)
			return err
		})
		time.Sleep(100 * time.Millisecond)
		began := time.Now()
		e.Apply(t, single.SetEndpoints(fresh))
		if last.Wait() == nil {
			waited = time.Since(began)
		}
	})
	if waited == 0 {
		return sample{values: []float64{failed}}
	}
	return sample{values: []float64{failed, waited.Seconds() * 1000}}
}
