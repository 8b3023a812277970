package contract

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/sluice-proxy/sluice/internal/dnscache"
	"github.com/sluice-proxy/sluice/internal/model"
)

// Relay is the Go data plane. It holds no socket until Import or Start, so a
// daemon can fill it with Services while its predecessor still serves.
//
// A takeover runs: old.Export, new.Import, old.Release, new.Start. Up to
// Release the successor has touched no socket, and old.Resume undoes it all.
type Relay interface {
	model.Plane
	Names
	// Namespace returns a descriptor of the relay's network namespace, which the caller must not close. It creates the
	// namespace on first use, unless Import has brought one.
	Namespace() (int, error)
	// Start opens the sockets that Import did not bring, steers traffic to them,
	// opens the lane and returns. Call it after the first full Apply, once the
	// namespace has its link.
	Start() error
	// Export pauses the relay and describes what it holds. Packets wait in
	// the sockets meanwhile, and the lane closes within a second.
	Export() (*Snapshot, error)
	// Pause stops the event loops. DNS connections over TCP carry on, since no snapshot has them.
	Pause()
	// Resume carries on after Export or Pause.
	Resume()
	// Import adopts a predecessor's snapshot, and does no I/O until Start. It
	// owns the descriptors from then on, also when it fails. A snapshot of format 1
	// has no namespace, and may also be imported after Start and Pause.
	Import(snapshot *Snapshot) error
	// Release ends the relay at once. It closes its descriptors, and tells neither the peers nor eBPF. It is for a
	// relay whose sockets another process holds: after Export, or after an Import that will not be started.
	Release()
	// Vacate closes the lane and hands off every connection that it can, until none is
	// left or ctx is done. Resume opens the lane again.
	Vacate(ctx context.Context)
	// Shutdown closes the lane, hands off every flow that it can, and serves the
	// rest until they end. When ctx is done it resets those that are left.
	Shutdown(ctx context.Context)
	// Stats may be called from any goroutine, at any time.
	Stats() Stats
}

// Snapshot is a paused relay.
type Snapshot struct {
	// Descriptors are the sockets that State refers to by index. Those from
	// Export still belong to the relay: send them, and do not close them.
	Descriptors []int
	// State is opaque and carries its own version. It includes bytes in flight,
	// so it can be as large as MaxSnapshotState.
	State []byte
}

// ErrSnapshotVersion is the error of Import for a snapshot of a later release.
var ErrSnapshotVersion = errors.New("the running daemon's connections cannot be taken over")

// MaxSnapshotState bounds Snapshot.State.
const MaxSnapshotState = 512 << 20

// Defaults of a Config.
const (
	DefaultUDPIdle      = 60 * time.Second
	DefaultUDPFlows     = 65536
	DefaultHandoffDelay = 20 * time.Millisecond
	DefaultMaxDelay     = 25 * time.Millisecond
)

// DefaultDialTimeouts returns the default of Config.DialTimeouts.
func DefaultDialTimeouts() []time.Duration {
	return []time.Duration{250 * time.Millisecond, 250 * time.Millisecond, 250 * time.Millisecond, 5 * time.Second}
}

// Config sets up a Relay. A zero duration, count or list means the default.
type Config struct {
	Kernel Kernel
	// DNSCache is needed even if DNS.Cache is false, to remove what an earlier daemon left there.
	DNSCache dnscache.Kernel
	// Log gets one line for each event of a flow at LevelFlow.
	Log *slog.Logger
	// DialTimeouts has one entry for each attempt. The last candidate always
	// gets the longest.
	DialTimeouts []time.Duration
	// UDPIdle is how long a silent UDP flow stays in the client cache, and
	// UDPFlows is how many the cache holds.
	UDPIdle  time.Duration
	UDPFlows int
	// Handoff moves flows that are older than HandoffDelay to the kernel.
	Handoff      bool
	HandoffDelay time.Duration
	// MaxDelay is how long work may wait for the relay, on average, before new flows go direct.
	MaxDelay time.Duration
	DNS      DNSConfig
	// Loops is the number of TCP event loops. The default follows GOMAXPROCS.
	Loops int
	// NeedPods is called, at a limited rate, for each Service whose connections are waiting for an endpoint. It may be
	// nil, and must not block.
	NeedPods func(model.ServiceName)
}

// LevelFlow is the level of per-flow logs, which is -v=4. It lies above -v=3 because some managed clusters run
// kube-proxy at that level all the time.
const LevelFlow = slog.Level(-4)
