package datapath

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"path/filepath"
	"runtime"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/conntrack"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
)

// FormatVersion is that of the pinned maps. See package store for when it must rise.
const FormatVersion = 2

// defaultMaxFlows follows kube-proxy's limit for conntrack, where each flow has an entry too.
func defaultMaxFlows() int { return min(max(32768*runtime.NumCPU(), 1<<17), 1<<20) }

// Options set up a Datapath. A zero count or duration means the default.
type Options struct {
	// PinDir is this network namespace's directory on a bpffs.
	PinDir   string
	MaxFlows int
	UDPIdle  time.Duration
	// Handoff says that the relay will offer its connections to the kernel.
	Handoff bool
	// Bypass lets lasting flows skip netfilter, where that changes nothing.
	Bypass bool
	// Meters keeps the figures of each Service port, also while no Tail is open.
	Meters bool
	Log    *slog.Logger
}

// Datapath is one daemon's handle on the eBPF programs, their maps and the nftables table. Its Writer is a model.Plane.
// The pinned maps, the attached programs and the table outlive the process.
type Datapath struct {
	*Writer
	specs map[string]*ebpf.MapSpec
	store *store.Store
	// collection has the maps as they were at Open. For a map that can grow, use Writer.maps, which has its
	// replacement.
	collection *ebpf.Collection
	table      *nftables.Table
	// upgrades is true if the stored state was of format 1.
	upgrades bool
	kernel   *kernel
	log      *slog.Logger
	// liveFlows is the count of the last sweep.
	liveFlows atomic.Int64
}

// Open loads the programs over the maps that an earlier daemon left, or new ones.
// What is attached keeps running until the caller attaches Programs.
func Open(options Options) (_ *Datapath, err error) {
	spec, err := loadSpec(options)
	if err != nil {
		return nil, err
	}
	d := &Datapath{log: options.Log, kernel: new(kernel), specs: spec.Maps}
	defer func() {
		if err != nil {
			_ = d.Close()
		}
	}()
	// This loads the conntrack module, whose functions the programs call.
	if d.kernel.conntrack, err = conntrack.Open(); err != nil {
		return nil, err
	}
	if d.table, err = nftables.Open(options.Log); err != nil {
		return nil, err
	}
	if err = d.findFormat1(options.PinDir); err != nil {
		return nil, err
	}
	if d.store, err = store.Open(options.PinDir, spec, FormatVersion); err != nil {
		return nil, err
	}
	if d.collection, err = loadCollection(spec, d.store.Maps()); err != nil {
		return nil, err
	}
	if err = d.store.PinProgram(bpf.CProgSluiceControl, d.collection.Programs[bpf.CProgSluiceControl]); err != nil {
		return nil, err
	}
	if err = d.kernel.open(d.collection, options.Log); err != nil {
		return nil, err
	}
	d.Writer = newWriter(maps.Clone(d.collection.Maps), d.grow, d.table)
	if err = d.Reload(); err != nil {
		return nil, err
	}
	return d, d.adoptFormat1()
}

func loadSpec(options Options) (*ebpf.CollectionSpec, error) {
	spec, err := bpf.LoadC()
	if err != nil {
		return nil, err
	}
	slots := uint32(cmp.Or(options.MaxFlows, defaultMaxFlows()))
	spec.Maps[bpf.CMapFlowRecords].MaxEntries = slots
	spec.Maps[bpf.CMapFlowIndex].MaxEntries = slots * uint32(bpf.CLegLEGS)
	spec.Maps[bpf.CMapFlowSlotBits].MaxEntries = (slots + slotsPerWord - 1) / slotsPerWord
	// On a larger machine, CPUs share the rings of recent connections.
	const mostRings = 64
	rings := uint32(min(runtime.NumCPU(), mostRings))
	spec.Maps[bpf.CMapRings].MaxEntries = rings
	spec.Maps[bpf.CMapRecents].MaxEntries *= rings
	return spec, errors.Join(
		spec.Variables[bpf.CVarRecentRings].Set(rings),
		spec.Variables[bpf.CVarFlowSlots].Set(slots),
		spec.Variables[bpf.CVarUdpIdle].Set(uint64(cmp.Or(options.UDPIdle, contract.DefaultUDPIdle))),
		spec.Variables[bpf.CVarHandoffEnabled].Set(options.Handoff),
		spec.Variables[bpf.CVarBypassEnabled].Set(options.Bypass),
		spec.Variables[bpf.CVarMetersAlways].Set(options.Meters),
		spec.Variables[bpf.CVarFirstNote].Set(firstNote(options.PinDir)),
	)
}

// firstNote returns the lowest of the skb->tc_index values by which one tc hook tells the next what it did to a packet.
// That field survives a veth, so two nodes on one kernel, as under kind, need different values. They derive from the
// namespace's inode number, which names the pin directory and which the kernel hands out in sequence.
func firstNote(pinDir string) uint16 {
	const lowest, notes, namespaces = 0x8000, 8, 0x1000
	inode, _ := strconv.ParseUint(filepath.Base(pinDir), 10, 64)
	return uint16(lowest + inode%namespaces*notes)
}

// Programs returns what is to be attached.
func (d *Datapath) Programs() hostnet.Programs {
	programs := d.collection.Programs
	return hostnet.Programs{
		Ingress: programs[bpf.CProgSluiceIngress], Egress: programs[bpf.CProgSluiceEgress],
		Return: programs[bpf.CProgSluiceReturn],
		Lookup: programs[bpf.CProgSluiceLookup], RelayLookup: programs[bpf.CProgSluiceRelayLookup],
	}
}

// Kernel returns the relay's view of the data path.
func (d *Datapath) Kernel() contract.Kernel { return d.kernel }

// GuardTable puts the nftables table back whenever another program changes it, until ctx ends.
func (d *Datapath) GuardTable(ctx context.Context, restored func()) error {
	return d.table.Watch(ctx, func() {
		// Flows that started meanwhile have untranslated conntrack entries.
		d.reviewUDP()
		restored()
	})
}

// Err says why the nftables table is not as it should be, or returns nil.
func (d *Datapath) Err() error { return d.table.Err() }

func (d *Datapath) slots() uint32 { return d.collection.Maps[bpf.CMapFlowRecords].MaxEntries() }

// Stats returns the kernel's counters. It reads no large map.
func (d *Datapath) Stats() (Stats, error) {
	stats, err := readCounters(d.collection.Maps[bpf.CMapCounters])
	failing, failingErr := d.countFailing()
	stats.Maps, stats.FailingEndpoints = d.Fill(), failing
	return stats, errors.Join(err, failingErr)
}

// Fill says how full each table is, as of the last sweep or write.
func (d *Datapath) Fill() []MapFill {
	flows := MapFill{Name: FlowTable, Entries: int(d.liveFlows.Load()), Capacity: int(d.slots())}
	return append([]MapFill{flows}, d.fill()...)
}

// Close closes this process's descriptors. The maps stay pinned, and the programs attached.
func (d *Datapath) Close() error {
	d.kernel.close()
	if d.table != nil {
		d.table.Close()
	}
	if d.collection != nil {
		d.collection.Close()
	}
	if d.store == nil {
		return nil
	}
	return d.store.Close()
}
