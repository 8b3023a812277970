package lab

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

// Cable is a link whose frames pass through this process, between two tap devices
// as a virtual machine has. It has no offloads, so every checksum is checked.
type Cable struct {
	// Bare makes it a pair of tun devices, whose packets have no Ethernet header.
	Bare bool
	// Each frame is lost, sent twice, or delayed past the next ones with these chances.
	Loss, Duplication, Reordering float64
	Seed                          uint64

	// Faults counts the frames that it has done any of that to.
	Faults atomic.Int64
}

const longestDelay = 3 * time.Millisecond

func (c *Cable) connect(t TB, mtu int, a, b netlab.End) {
	t.Helper()
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	first, second := c.plug(t, mtu, a), c.plug(t, mtu, b)
	running.Go(func() { c.carry(first, second, 1) })
	running.Go(func() { c.carry(second, first, 2) })
}

func (c *Cable) plug(t TB, mtu int, end netlab.End) *os.File {
	t.Helper()
	request, err := unix.NewIfreq(end.Name)
	Must(t, err)
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	if c.Bare {
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	}
	var fd int
	Must(t, end.In.Do(func() (err error) {
		if fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err != nil {
			return err
		}
		return unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}))
	device := os.NewFile(uintptr(fd), end.Name)
	t.Cleanup(func() { _ = device.Close() })
	Must(t, end.In.SetMTU(end.Name, cmp.Or(mtu, 1500)))
	if end.Bridge != "" {
		Must(t, end.In.JoinBridge(end.Name, end.Bridge))
	}
	Must(t, end.In.SetUp(end.Name, true))
	Must(t, end.In.AddAddresses(end.Name, end.Addresses...))
	return device
}

func (c *Cable) carry(from, to *os.File, direction uint64) {
	random := rand.New(rand.NewPCG(c.Seed, direction))
	buffer := make([]byte, 1<<16)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		copies, delay := 1, time.Duration(0)
		switch chance := random.Float64(); {
		case chance < c.Loss:
			copies = 0
		case chance < c.Loss+c.Duplication:
			copies = 2
		case chance < c.Loss+c.Duplication+c.Reordering:
			delay = 1 + time.Duration(random.Int64N(int64(longestDelay)))
		}
		if copies != 1 || delay > 0 {
			c.Faults.Add(1)
		}
		if delay > 0 {
			frame := bytes.Clone(buffer[:n])
			time.AfterFunc(delay, func() { _, _ = to.Write(frame) })
			continue
		}
		for range copies {
			_, _ = to.Write(buffer[:n]) // a link that is down loses frames
		}
	}
}
