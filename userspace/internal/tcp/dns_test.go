package tcp

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/contract/fake"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// branchless fails each Branch with its error.
type branchless struct {
	*fake.Kernel
	err error
}

func (k branchless) Branch(*contract.Flow, netip.AddrPort) (contract.Flow, error) {
	return contract.Flow{}, fmt.Errorf("branch: %w", k.err)
}

func TestADNSEndpointIsNotBlamedForTheNodesShortages(t *testing.T) {
	for cause, blamed := range map[error]bool{
		unix.ECONNREFUSED: true, context.DeadlineExceeded: true,
		unix.EMFILE: false, unix.ENOBUFS: false, unix.EADDRNOTAVAIL: false, unix.EADDRINUSE: false,
		contract.ErrFull: false, contract.ErrNoPort: false, contract.ErrNoFlow: false, contract.ErrNoEndpoint: false,
	} {
		r := newDialRig(t, newFakeKernel(), 1)
		r.config.Kernel = branchless{r.kernel, cause}
		for range 3 {
			legs := &dnsLegs{
				worker: r.workers[0], flow: contract.Flow{Client: netip.AddrPortFrom(greedy, 4000)}, port: r.port(),
			}
			if _, err := legs.Dial(t.Context(), 1); err == nil {
				t.Fatal("the dial succeeded")
			}
		}
		if skipped := r.port().IsSkipped(endpoint(0), greedy, r.dialer.loop.Now()); skipped != blamed {
			t.Errorf("after %v, skipped is %t", cause, skipped)
		}
	}
}

func TestADNSConnectionThatCannotStartClosesTheEndpointsSocket(t *testing.T) {
	// A pipe cannot become a connection, and its other end shows whether it was closed.
	var client, endpoint [2]int
	if err := errors.Join(unix.Pipe2(client[:], unix.O_NONBLOCK), unix.Pipe2(endpoint[:], unix.O_NONBLOCK)); err != nil {
		t.Fatal(err)
	}
	c := &conn{worker: newDialRig(t, newFakeKernel(), 1).workers[0]}
	c.client.fd, c.endpoint.fd = sock.FD(client[1]), sock.FD(endpoint[1])
	if c.serveDNS() == nil {
		t.Fatal("a pipe was served")
	}
	for side, fd := range map[string]int{"client": client[0], "endpoint": endpoint[0]} {
		if _, err := unix.Read(fd, make([]byte, 1)); err != nil {
			t.Errorf("the %s's descriptor stays open: %v", side, err)
		}
		_ = unix.Close(fd)
	}
}

// A daemon hurries for a rollback, and serves on if its successor then fails.
func TestDNSConnectionsLastAgainAfterAFailedRollback(t *testing.T) {
	r := newDialRig(t, newFakeKernel(), 1)
	before := r.streams.context()
	r.Resume()
	r.Hurry()
	if before.Err() == nil || r.streams.context().Err() == nil {
		t.Error("DNS connections were not told to end")
	}
	r.Resume()
	if r.streams.context().Err() != nil {
		t.Error("a new DNS connection would be told to end at once")
	}
}
