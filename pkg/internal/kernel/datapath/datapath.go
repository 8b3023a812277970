package datapath

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/conntrack"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
)

// FormatVersion is that of the pinned maps. See package store for when it must rise.
const FormatVersion = 1

// DefaultRelayPort is that of Options.
const DefaultRelayPort = 10260

// defaultMaxFlows follows kube-proxy's limit for conntrack, where each flow has an entry too.
func defaultMaxFlows() int { return min(max(32768*runtime.NumCPU(), 1<<17), 1<<20) }

// Options set up a Datapath. A zero port, count or duration means the default.
type Options struct {
	// PinDir is this network namespace's directory on a bpffs.
	PinDir    string
	Mark      uint32
	RelayPort uint16
	MaxFlows  int
	UDPIdle   time.Duration
	Log       *slog.Logger
}

// Datapath is one daemon's hold on the kernel's half of sluice. Its Writer is a
// model.Plane. Nothing that it makes ends with the process.
type Datapath struct {
	*Writer
	specs map[string]*ebpf.MapSpec
	store *store.Store
	// collection has the maps as they were at Open. Those that grow are the Writer's.
	collection *ebpf.Collection
	kernel     *kernel
	log        *slog.Logger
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
	if d.store, err = store.Open(options.PinDir, spec, FormatVersion); err != nil {
		return nil, err
	}
	if d.collection, err = d.load(spec); err != nil {
		return nil, err
	}
	program := d.collection.Programs[bpf.CProgSluiceControl]
	if err = d.store.PinProgram(bpf.CProgSluiceControl, program); err != nil {
		return nil, err
	}
	if err = d.kernel.open(d.collection, options); err != nil {
		return nil, err
	}
	d.Writer = &Writer{maps: maps.Clone(d.collection.Maps), grow: d.grow}
	return d, d.Reload()
}

func loadSpec(options Options) (*ebpf.CollectionSpec, error) {
	spec, err := bpf.LoadC()
	if err != nil {
		return nil, err
	}
	slots := uint32(cmp.Or(options.MaxFlows, defaultMaxFlows()))
	spec.Maps[bpf.CMapFlows].MaxEntries = slots
	spec.Maps[bpf.CMapLegs].MaxEntries = slots * uint32(bpf.CLegLEGS)
	spec.Maps[bpf.CMapUsedSlots].MaxEntries = (slots + slotsPerWord - 1) / slotsPerWord
	return spec, errors.Join(
		spec.Variables[bpf.CVarFlowSlots].Set(slots),
		spec.Variables[bpf.CVarRelayMark].Set(options.Mark),
		spec.Variables[bpf.CVarRelayPort].Set(cmp.Or(options.RelayPort, DefaultRelayPort)),
		spec.Variables[bpf.CVarUdpIdle].Set(uint64(cmp.Or(options.UDPIdle, contract.DefaultUDPIdle))),
	)
}

// load does without conntrack's functions on a kernel that lacks them.
func (d *Datapath) load(spec *ebpf.CollectionSpec) (*ebpf.Collection, error) {
	try := func(asksConntrack bool) (*ebpf.Collection, error) {
		if err := spec.Variables[bpf.CVarAsksConntrack].Set(asksConntrack); err != nil {
			return nil, err
		}
		return ebpf.NewCollectionWithOptions(spec, ebpf.CollectionOptions{MapReplacements: d.store.Maps()})
	}
	collection, cause := try(true)
	if cause == nil {
		return collection, nil
	}
	collection, err := try(false)
	if err != nil {
		return nil, fmt.Errorf("load the eBPF programs: %w", err)
	}
	d.log.Warn("eBPF cannot ask conntrack on this kernel, so source ports may clash with other connections", "cause", cause)
	return collection, nil
}

// Programs returns what is to be attached.
func (d *Datapath) Programs() hostnet.Programs {
	programs := d.collection.Programs
	return hostnet.Programs{
		Ingress: programs[bpf.CProgSluiceIngress], Egress: programs[bpf.CProgSluiceEgress],
		TurnIngress: programs[bpf.CProgSluiceTurn], LoopbackEgress: programs[bpf.CProgSluiceEgress],
		Lookup: programs[bpf.CProgSluiceLookup],
	}
}

// Kernel returns the relay's view of the data path.
func (d *Datapath) Kernel() contract.Kernel { return d.kernel }

// ReclaimUDP takes over the UDP flows that kube-proxy's conntrack entries still
// translate. A client that keeps sending would keep such an entry for ever.
func (d *Datapath) ReclaimUDP() (int, error) {
	return d.kernel.conntrack.DeleteTranslatedUDP(d.isUDPFrontend)
}

func (d *Datapath) slots() uint32 { return d.collection.Maps[bpf.CMapFlows].MaxEntries() }

// Stats returns the kernel's counters. It reads no large map.
func (d *Datapath) Stats() (Stats, error) {
	stats, err := readCounters(d.collection.Maps[bpf.CMapCounters])
	flows := MapFill{Name: bpf.CMapFlows, Entries: int(d.liveFlows.Load()), Capacity: int(d.slots())}
	stats.Maps = append([]MapFill{flows}, d.fill()...)
	return stats, err
}

// Close releases this process's hold. The maps stay pinned, and the programs attached.
func (d *Datapath) Close() error {
	d.kernel.close()
	if d.collection != nil {
		d.collection.Close()
	}
	if d.store == nil {
		return nil
	}
	return d.store.Close()
}
