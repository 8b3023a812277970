// Package format1 looks after the flows of a release that used format 1.
//
// That release translated packets in eBPF, without conntrack, and some of its flows will
// live for days. So its programs stay loaded, with their maps, and today's programs pass
// them the packets of those flows. They start no new ones. When none is left, they go.
package format1

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
)

// Version is the number of the format.
const Version = 1

// The names that format 1 gave its programs and maps.
const (
	controlName  = "sluice_control"
	ingressName  = "sluice_ingress"
	egressName   = "sluice_egress"
	flowsName    = "flows"
	indexName    = "legs"
	settingsName = "settings"
	servicesName = "services_holder"
	membersName  = "members_holder"
)

// Table is the flow table of format 1. Its methods are safe for concurrent use, with one Sweep at a time.
type Table struct {
	control *ebpf.Program
	maps    map[string]*ebpf.Map
	// unsettled holds the slots of the hand-offs that the last Sweep found unfinished.
	unsettled map[uint32]bool
}

// OpenStored returns the table of a node whose stored state is still of format 1, or else nil.
func OpenStored(pinDir string) (*Table, error) {
	current, err := store.OpenCurrent(pinDir, Version)
	if errors.Is(err, store.ErrNoState) || errors.Is(err, store.ErrVersion) {
		return nil, nil //nolint:nilnil // most nodes have none
	}
	if err != nil {
		return nil, err
	}
	defer current.Close()
	control, err := current.Programs[controlName].Clone()
	if control == nil {
		return nil, err
	}
	return open(control)
}

// OpenAdopted returns the table that Adopt has put among today's maps, or else nil.
func OpenAdopted(maps map[string]*ebpf.Map) (*Table, error) {
	var control *ebpf.Program
	err := maps[bpf.CMapFormat1Programs].Lookup(bpf.CFormat1ProgramFORMAT1CONTROL, &control)
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil, nil //nolint:nilnil // most nodes have none
	}
	if err != nil {
		return nil, fmt.Errorf("open the programs of format 1: %w", err)
	}
	return open(control)
}

// open finds the maps through the control program that uses them, since an upgrade removes their pins.
func open(control *ebpf.Program) (*Table, error) {
	t := &Table{control: control, maps: map[string]*ebpf.Map{}}
	info, err := control.Info()
	if err != nil {
		t.Close()
		return nil, fmt.Errorf("open the maps of format 1: %w", err)
	}
	ids, _ := info.MapIDs()
	for _, id := range ids {
		if err := t.openMap(id); err != nil {
			t.Close()
			return nil, fmt.Errorf("open the maps of format 1: %w", err)
		}
	}
	return t, nil
}

func (t *Table) openMap(id ebpf.MapID) error {
	m, err := ebpf.NewMapFromID(id)
	if err != nil {
		return err
	}
	info, err := m.Info()
	if err != nil || !slices.Contains([]string{flowsName, indexName, settingsName, servicesName, membersName}, info.Name) {
		return errors.Join(err, m.Close())
	}
	t.maps[info.Name] = m
	return nil
}

// Close closes this process's descriptors of the control program and the maps.
func (t *Table) Close() {
	_ = t.control.Close()
	for _, m := range t.maps {
		_ = m.Close()
	}
}

// Adopt puts the old programs and their flow index in the maps where today's programs look for them. Call it before
// attaching today's programs: the hooks hold the last references to the old ones, so the kernel would free them.
func (t *Table) Adopt(maps map[string]*ebpf.Map) error {
	hooks, err := t.findHooks()
	if err != nil {
		return fmt.Errorf("find the programs of format 1: %w", err)
	}
	programs := maps[bpf.CMapFormat1Programs]
	errs := []error{
		programs.Put(bpf.CFormat1ProgramFORMAT1CONTROL, t.control),
		maps[bpf.CMapFormat1Index].Put(uint32(0), t.maps[indexName]),
	}
	for place, program := range hooks {
		errs = append(errs, programs.Put(place, program), program.Close())
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("keep the programs of format 1: %w", err)
	}
	return nil
}

// findHooks finds format 1's tc ingress and egress programs. They have no pins of their own, so it searches all loaded
// programs by name. It takes only those that use this table's index map, since other network namespaces have their own.
func (t *Table) findHooks() (map[bpf.CFormat1Program]*ebpf.Program, error) {
	places := map[string]bpf.CFormat1Program{
		ingressName: bpf.CFormat1ProgramFORMAT1INGRESS, egressName: bpf.CFormat1ProgramFORMAT1EGRESS,
	}
	index, err := t.maps[indexName].Info()
	if err != nil {
		return nil, err
	}
	indexID, _ := index.ID()
	hooks := map[bpf.CFormat1Program]*ebpf.Program{}
	for id := ebpf.ProgramID(0); ; {
		id, err = ebpf.ProgramGetNextID(id)
		if errors.Is(err, os.ErrNotExist) {
			return hooks, nil
		} else if err != nil {
			return nil, err
		}
		program, err := ebpf.NewProgramFromID(id)
		if err != nil {
			continue // it has just been unloaded
		}
		if info, err := program.Info(); err == nil {
			place, isHook := places[info.Name]
			if used, _ := info.MapIDs(); isHook && slices.Contains(used, indexID) {
				// IDs rise, so a later match is a later daemon's program. Keep it, and close the earlier one below.
				program, hooks[place] = hooks[place], program
			}
		}
		_ = program.Close()
	}
}

// Forget undoes Adopt. The kernel frees the programs and their maps once no process holds them.
func Forget(maps map[string]*ebpf.Map) error {
	errs := []error{maps[bpf.CMapFormat1Index].Delete(uint32(0))}
	for place := range bpf.CFormat1ProgramFORMAT1PROGRAMS {
		errs = append(errs, maps[bpf.CMapFormat1Programs].Delete(place))
	}
	return errors.Join(slices.DeleteFunc(errs, func(err error) bool { return errors.Is(err, ebpf.ErrKeyNotExist) })...)
}
