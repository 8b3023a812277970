package datapath

import (
	"fmt"
	"sync"

	"github.com/cilium/ebpf"
	"golang.org/x/sync/errgroup"
)

// loadCollection loads the programs over the stored maps. The verifier takes most of a start's
// time and uses one CPU for a program, so the programs are loaded side by side.
func loadCollection(spec *ebpf.CollectionSpec, stored map[string]*ebpf.Map) (*ebpf.Collection, error) {
	onlyMaps := *spec
	onlyMaps.Programs = nil
	loaded, err := ebpf.NewCollectionWithOptions(&onlyMaps, ebpf.CollectionOptions{MapReplacements: stored})
	if err != nil {
		return nil, fmt.Errorf("make the eBPF maps: %w", err)
	}
	// The loads must not share a btf.Cache. Decoding a module's types writes to the kernel's types without their lock,
	// which can crash the process on any kernel whose conntrack is a module.
	options := ebpf.CollectionOptions{MapReplacements: loaded.Maps}
	var loading errgroup.Group
	var mu sync.Mutex
	for name := range spec.Programs {
		one := withOnlyProgram(spec, name)
		loading.Go(func() error {
			part, err := ebpf.NewCollectionWithOptions(one, options)
			if err != nil {
				return err
			}
			defer part.Close()
			mu.Lock()
			defer mu.Unlock()
			loaded.Programs[name] = part.DetachProgram(name)
			return nil
		})
	}
	if err := loading.Wait(); err != nil {
		loaded.Close()
		return nil, fmt.Errorf("load the eBPF programs: %w", err)
	}
	return loaded, nil
}

// withOnlyProgram returns a copy of spec with just one program. The copy omits the maps' initial contents, because the
// shared maps have been filled already.
func withOnlyProgram(spec *ebpf.CollectionSpec, name string) *ebpf.CollectionSpec {
	one := (&ebpf.CollectionSpec{
		Maps: spec.Maps, Programs: map[string]*ebpf.ProgramSpec{name: spec.Programs[name]}, ByteOrder: spec.ByteOrder,
	}).Copy()
	for _, m := range one.Maps {
		m.Contents = nil
	}
	return one
}
