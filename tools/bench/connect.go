package main

import (
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

// measureConnectTime has the entrants connect in turn, each too seldom for its Service to be busy.
func (r *round) measureConnectTime(t lab.TB) {
	const table, samples, period = "connect-time", 300, 25 * time.Millisecond
	if !r.wants(table) {
		return
	}
	r.progress(r.tables[table].Title)
	entrants := r.among(nftables, sluice, sluiceDirect)
	times := make([][]float64, len(entrants))
	for range samples {
		for i, e := range entrants {
			time.Sleep(period / time.Duration(len(entrants)))
			times[i] = append(times[i], float64(timeConnect(t, e.client, e.address(httpPort)))/float64(time.Microsecond))
		}
	}
	for i, e := range entrants {
		slices.Sort(times[i])
		percentiles := sample{values: []float64{times[i][samples/2], times[i][samples*99/100]}}
		r.tables[table].Add(r.attempt(table, e, func(lab.TB) sample { return percentiles }, 0))
	}
}

// timeConnect times the system call alone, without Go's poller.
func timeConnect(t lab.TB, from *lab.Host, to netip.AddrPort) (took time.Duration) {
	lab.Must(t, from.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		began := time.Now()
		err = unix.Connect(fd, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())})
		took = time.Since(began)
		return err
	}))
	return took
}
