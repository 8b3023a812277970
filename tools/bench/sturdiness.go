package main

import (
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

// measureAlone adds a run of each entrant to a table, if that was asked for.
func (r *round) measureAlone(table string, entrants []*entrant, work func(lab.TB, *entrant) sample) {
	if !r.wants(table) {
		return
	}
	r.progress(r.tables[table].Title)
	for _, e := range entrants {
		r.tables[table].Add(r.attempt(table, e, func(t lab.TB) sample { return work(t, e) }, 0))
	}
}

func (r *round) measureIdle() {
	const connections = 4000
	kernel := func(t lab.TB) float64 { return 1024 * kibibytes(t, "/proc/meminfo", "SUnreclaim") }
	r.measureAlone("idle", r.among(nftables, sluice, sluiceDirect, haproxy, sluiceInGo), func(t lab.TB, e *entrant) sample {
		// The kernel takes a moment to free the sockets of the entrant before.
		time.Sleep(time.Second)
		proxyBefore, kernelBefore := e.proxy.Memory(t), kernel(t)
		for range connections {
			e.client.Open(t, lab.TCP, e.address(echoPort))
		}
		time.Sleep(300 * time.Millisecond)
		return sample{
			values: []float64{
				max(float64(e.proxy.Memory(t)-proxyBefore), 0) / connections,
				max(kernel(t)-kernelBefore, 0) / connections,
			},
		}
	})
}

// failures makes 300 requests in 3 s, each with 2 s to finish, while disturb runs.
func (a *arena) failures(to netip.AddrPort, disturb func()) float64 {
	var failed atomic.Int32
	var requests sync.WaitGroup
	for i := range 300 {
		requests.Go(func() {
			time.Sleep(time.Duration(i) * 10 * time.Millisecond)
			if _, err := a.client.Probe(lab.TCP, to, 2*time.Second); err != nil {
				failed.Add(1)
			}
		})
	}
	disturb()
	requests.Wait()
	return float64(failed.Load())
}

// measureDisruption gives each contender a new arena, whose API server is at work.
func (r *round) measureDisruption() {
	r.measureAlone("disruption", r.among(nftables, sluice, sluiceDirect), func(t lab.TB, e *entrant) sample {
		a := newArena(t, withinNode, true)
		e.start(t, a, a.Node1)
		var pods []*lab.Server
		for i := range 6 {
			pods = append(pods, a.Nodes[i/5].AddPod(t, fmt.Sprint("app-", i)).Serve(t, 8080))
		}
		app := a.Service("app", pods[0], pods[1], pods[2])
		a.Apply(t, app)
		to := app.ClusterIP(lab.IPv4)
		a.client.Await(t, lab.TCP, to)

		// Each pod stops listening at SIGTERM, a moment before its slice says so.
		rolling := a.failures(to, func() {
			for i := range 3 {
				time.Sleep(500 * time.Millisecond)
				pods[i].StopListening()
				time.Sleep(200 * time.Millisecond)
				a.Apply(t, app.SetEndpoints(pods[i+1], pods[i+2], pods[i+3]))
			}
		})
		// The API server would not hear of this for most of a minute.
		death := a.failures(to, func() { pods[5].Host.Silence(t) })
		return sample{values: []float64{rolling, death}}
	})
}
