//go:build kubelet

package kubelet

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/lab"
)

// frontends are those of the Service echo.
var frontends = []netip.AddrPort{netip.MustParseAddrPort("10.96.0.20:7"), netip.MustParseAddrPort("[fd00:96::20]:7")}

const (
	// answerTimeout allows TCP to send a SYN again, which is slow but no failure.
	answerTimeout = 10 * time.Second
	pace          = 10 * time.Millisecond
	flowsHeld     = 8
)

// enter returns the network namespace that containerd made for a pod.
func (c *site) enter(t *testing.T, pod string) *lab.Host {
	ips := strings.Fields(c.Kubectl(t, "get", "pod", pod, "--output=jsonpath={.status.podIPs[*].ip}"))
	addresses := lab.Addresses{IPv4: netip.MustParseAddr(ips[0]), IPv6: netip.MustParseAddr(ips[1])}
	paths, err := filepath.Glob(filepath.Join(c.node.Root, "run/netns/*"))
	lab.Must(t, err)
	for _, path := range paths {
		ns, err := netlab.Open(pod, path)
		lab.Must(t, err)
		t.Cleanup(ns.Close)
		// Only the pod that has an address can bind it.
		if conn, err := ns.ListenUDP(netip.AddrPortFrom(addresses.IPv4, 0)); err == nil {
			lab.Must(t, conn.Close())
			return &lab.Host{Namespace: ns, Addresses: addresses}
		}
	}
	t.Fatalf("none of %q has the address of the pod %s", paths, pod)
	return nil
}

func (c *site) awaitServices(t *testing.T) {
	for _, frontend := range frontends {
		c.client.Await(t, lab.TCP, frontend)
		c.client.Await(t, lab.UDP, frontend)
	}
}

// openConnections opens new connections, one after another, until the test ends. None may fail.
func (c *site) openConnections(t *testing.T) {
	for _, frontend := range frontends {
		repeat(t, 1, fmt.Sprint("new connections to ", frontend), func(int, uint64) error {
			_, err := c.client.Probe(lab.TCP, frontend, answerTimeout)
			return err
		})
	}
}

// holdFlows opens flows, and checks the bytes that they echo until the test ends.
func (c *site) holdFlows(t *testing.T, protocol lab.Protocol) {
	for _, frontend := range frontends {
		var conns [flowsHeld]*lab.Conn
		for i := range conns {
			conns[i], _ = c.client.Open(t, protocol, frontend)
		}
		repeat(t, flowsHeld, fmt.Sprintf("echoes on held %s flows to %s", protocol, frontend),
			func(worker int, seed uint64) error {
				return conns[worker].Echo(echo.Payload(seed, 1000))
			})
	}
}

// repeat has workers take a step until the test ends, and once more after that.
func repeat(t *testing.T, workers int, what string, step func(worker int, seed uint64) error) {
	var running sync.WaitGroup
	var steps, slow atomic.Uint64
	for worker := range workers {
		running.Go(func() {
			for last := false; !last; time.Sleep(time.Duration(workers) * pace) {
				last = t.Context().Err() != nil
				start := time.Now()
				if err := step(worker, steps.Add(1)); err != nil {
					t.Errorf("%s: %s: %v", start.Format(time.StampMilli), what, err)
					return
				}
				if time.Since(start) >= time.Second {
					slow.Add(1)
				}
			}
		})
	}
	t.Cleanup(func() {
		running.Wait()
		t.Logf("%d %s; %d took a second or more", steps.Load(), what, slow.Load())
	})
}
