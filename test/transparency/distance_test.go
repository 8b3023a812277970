package transparency

import (
	"bytes"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

// addDistantHost puts a host behind the router, on a link with the given round-trip time. The rest of spareNetwork is
// routed to it too. Not every kernel has netem, so the packets pass through this process between two tun devices.
func addDistantHost(t *testing.T, router *lab.Host, roundTrip time.Duration) *lab.Host {
	t.Helper()
	host := newHost(t, "distant", spareNetwork.Nth(2))
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	near, far := addTun(t, router, "distant", spareNetwork.Nth(1)), addTun(t, host, lab.Uplink, host.Addresses)
	running.Go(func() { carryLate(near, far, roundTrip/2) })
	running.Go(func() { carryLate(far, near, roundTrip/2) })
	for _, family := range lab.Families {
		lab.Must(t, host.SetRoutes(netlab.Route{To: netlab.Everywhere(host.IP(family)), Link: lab.Uplink}))
	}
	return host
}

func addTun(t *testing.T, host *lab.Host, name string, addresses lab.Addresses) *os.File {
	t.Helper()
	request, err := unix.NewIfreq(name)
	lab.Must(t, err)
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	var fd int
	lab.Must(t, host.Do(func() (err error) {
		fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		return unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}))
	device := os.NewFile(uintptr(fd), name)
	t.Cleanup(func() { _ = device.Close() })
	lab.Must(t, host.SetUp(name, true))
	lab.Must(t, host.AddAddresses(name, within(spareNetwork, addresses)...))
	return device
}

// carryLate passes each packet on after a delay, and in order, until the device that it reads is closed.
func carryLate(from, to *os.File, delay time.Duration) {
	type packet struct {
		data []byte
		due  time.Time
	}
	inFlight := make(chan packet, 1024)
	go func() {
		defer close(inFlight)
		buffer := make([]byte, 1<<16)
		for {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			inFlight <- packet{bytes.Clone(buffer[:n]), time.Now().Add(delay)}
		}
	}()
	for p := range inFlight {
		time.Sleep(time.Until(p.due))
		_, _ = to.Write(p.data)
	}
}
