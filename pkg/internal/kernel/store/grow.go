package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
)

// isHolder reports whether spec is a holder: a map of maps through which the programs reach a map that may be replaced
// by a larger one. Each load of the programs makes its own holders, so only the inner map is stored.
func isHolder(spec *ebpf.MapSpec) bool { return spec.Type == ebpf.ArrayOfMaps }

// keepGrowth raises the size of each inner map in spec to that of the largest stored map of its name.
func keepGrowth(spec *ebpf.CollectionSpec, stored map[string][]*ebpf.Map) {
	for _, holder := range spec.Maps {
		if !isHolder(holder) {
			continue
		}
		for _, content := range holder.Contents {
			name, _ := content.Value.(string)
			for _, m := range stored[name] {
				spec.Maps[name].MaxEntries = max(spec.Maps[name].MaxEntries, m.MaxEntries())
			}
		}
	}
}

// Replace pins a map in the place of another, in one step. Both stay open until
// Close, since a migration may still be writing to the old one.
func (s *Store) Replace(name string, m *ebpf.Map) error {
	s.replacements = append(s.replacements, m)
	// Pin the map in a subdirectory first, and rename it into place. loadMaps skips subdirectories, so a pin that a
	// kill leaves there is harmless.
	aside := filepath.Join(s.path(), "replacement")
	next := filepath.Join(aside, name)
	err := errors.Join(os.RemoveAll(aside), os.Mkdir(aside, 0o700))
	if err == nil {
		err = pinMap(m, next)
	}
	if err == nil {
		err = os.Rename(next, filepath.Join(s.path(), name))
	}
	if err != nil {
		return fmt.Errorf("pin map %s: %w", name, err)
	}
	return nil
}
