// Package store keeps eBPF maps pinned across restarts, upgrades and rollbacks.
//
// Each start of the daemon makes a generation: a directory that pins one map of
// each name. A map whose definition is unchanged is the same kernel object in
// both generations. Any other is made anew and filled from the old one, field
// by field, as the kernel's BTF describes it.
//
//	maps/current -> 7-v1
//	maps/7-v1/        committed
//	maps/8-v2/        complete; its programs may or may not be attached
//	maps/9-building/  half-built
//
// Every step from one state to the next is a single rename, so a kill at any
// point leaves something that Open understands. This arrangement of names is
// shared by all releases, and does not change with the version.
//
// The version need only rise when an older release would misread the maps. A
// field keeps its name as long as it keeps its meaning, enumerators keep their
// numbers, and a new field must take zero as its starting value.
package store

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
)

// Store is a generation of maps that this process writes. The caller makes sure
// that one process at a time opens a directory.
type Store struct {
	root         string
	generation   generation
	maps         map[string]*ebpf.Map
	replacements []*ebpf.Map
	migrations   []*migration
	// abandoned holds the maps of a newer release, to be counted at Commit.
	abandoned []namedMap
	report    Report
	// held keeps a successor from removing the generation, which this daemon still needs if that successor fails.
	held *os.File
}

type namedMap struct {
	name string
	*ebpf.Map
}

// Open makes a generation with every map of spec, except the data sections and the maps of maps (see isHolder). It
// raises the sizes in spec to those that the stored maps have grown to. The running generation stays current and
// untouched until Commit. Versions start at 1.
func Open(dir string, spec *ebpf.CollectionSpec, version int) (*Store, error) {
	root := filepath.Join(dir, mapsDir)
	if err := os.MkdirAll(root, 0o700); err != nil {
		return nil, fmt.Errorf("create pin directory: %w", err)
	}
	sources, highest, err := survey(root)
	if err != nil {
		return nil, fmt.Errorf("read stored state in %s: %w", root, err)
	}
	s := &Store{
		root:       root,
		generation: generation{sequence: highest + 1, version: version},
		maps:       map[string]*ebpf.Map{},
		report:     Report{Migrated: map[string]int{}, Lost: map[string]int{}},
	}
	if err := s.build(spec, sources); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Store) build(spec *ebpf.CollectionSpec, sources []generation) (err error) {
	stored, err := s.load(sources)
	defer func() {
		for _, candidates := range stored {
			for _, m := range candidates {
				_ = m.Close()
			}
		}
	}()
	if err != nil {
		return err
	}

	building := filepath.Join(s.root, s.generation.buildingName())
	if err := os.MkdirAll(filepath.Join(building, programsDir), 0o700); err != nil {
		return fmt.Errorf("create generation: %w", err)
	}
	defer func() {
		if err != nil {
			_ = os.RemoveAll(building) // or else the next Open does it
		}
	}()
	keepGrowth(spec, stored)
	for _, name := range slices.Sorted(maps.Keys(spec.Maps)) {
		if strings.HasPrefix(name, ".") || isHolder(spec.Maps[name]) {
			continue
		}
		if err := s.adopt(name, spec.Maps[name], stored[name]); err != nil {
			return fmt.Errorf("open map %s: %w", name, err)
		}
		if err := pinMap(s.maps[name], filepath.Join(building, name)); err != nil {
			return fmt.Errorf("pin map %s: %w", name, err)
		}
	}
	if err := s.CatchUp(); err != nil {
		return err
	}
	if s.held, err = hold(building); err != nil {
		return fmt.Errorf("lock generation: %w", err)
	}
	if err := os.Rename(building, s.path()); err != nil {
		return fmt.Errorf("complete generation: %w", err)
	}
	return nil
}

// load opens the distinct maps of the sources by name, newest first, and sets
// aside those that only a newer release can read.
func (s *Store) load(sources []generation) (map[string][]*ebpf.Map, error) {
	stored := map[string][]*ebpf.Map{}
	seen := map[ebpf.MapID]bool{}
	for _, source := range sources {
		s.report.Found = max(s.report.Found, source.version)
		newer := source.version > s.generation.version
		s.report.Newer = s.report.Newer || newer
		pinned, err := loadMaps(filepath.Join(s.root, source.name()))
		if err != nil {
			return stored, err
		}
		for name, m := range pinned {
			id := idOf(m)
			switch {
			case seen[id]:
				_ = m.Close()
			case newer:
				s.abandoned = append(s.abandoned, namedMap{name, m})
			default:
				stored[name] = append(stored[name], m)
			}
			seen[id] = true
		}
	}
	return stored, nil
}

// adopt reuses the newest stored map if it fits, or else makes one, and plans to
// fill it from the others.
func (s *Store) adopt(name string, spec *ebpf.MapSpec, stored []*ebpf.Map) (err error) {
	reuse := false
	if len(stored) > 0 {
		if reuse, err = fits(stored[0], spec); err != nil {
			return err
		}
	}
	var target *ebpf.Map
	if reuse {
		target, err = stored[0].Clone()
		stored = stored[1:]
	} else {
		spec = spec.Copy()
		spec.Pinning = ebpf.PinNone
		target, err = ebpf.NewMap(spec)
	}
	if err != nil {
		return err
	}
	s.maps[name] = target
	for _, source := range stored {
		if !holdsData(source.Type()) {
			continue
		}
		m, err := newMigration(name, source, target)
		if err != nil {
			return err
		}
		s.migrations = append(s.migrations, m)
	}
	return nil
}

func fits(m *ebpf.Map, spec *ebpf.MapSpec) (bool, error) {
	if spec.Compatible(m) != nil {
		return false, nil //nolint:nilerr // the error only lists the differences
	}
	if !holdsData(m.Type()) {
		return true, nil
	}
	t, err := describe(m)
	if err != nil {
		return false, err
	}
	return t.key.matches(layoutOf(spec.Key, spec.KeySize)) && t.value.matches(layoutOf(spec.Value, spec.ValueSize)), nil
}

// Maps returns the maps by name, for ebpf.CollectionOptions.MapReplacements.
// They stay open until Close.
func (s *Store) Maps() map[string]*ebpf.Map { return maps.Clone(s.maps) }

// PinProgram keeps a program with this generation, for OpenCurrent.
func (s *Store) PinProgram(name string, program *ebpf.Program) error {
	clone, err := program.Clone() // pinning a program twice would move its first pin
	if err == nil {
		defer func() { _ = clone.Close() }()
		err = clone.Pin(filepath.Join(s.path(), programsDir, name))
	}
	if err != nil {
		return fmt.Errorf("pin program %s: %w", name, err)
	}
	return nil
}

// CatchUp copies what the old programs have written to migrated maps since Open.
// Call it just before attaching the new programs, which do not know the flows
// that started in between. It costs nothing when no map was migrated.
func (s *Store) CatchUp() error {
	for _, m := range s.migrations {
		if err := m.run(); err != nil {
			return fmt.Errorf("migrate map %s: %w", m.name, err)
		}
	}
	return nil
}

// Commit catches up once more, makes this generation the current one and removes
// all others. Call it once the new programs are attached. The witness may be nil.
func (s *Store) Commit(witness Witness) (Report, error) {
	if err := s.CatchUp(); err != nil {
		return s.report, err
	}
	if err := s.count(witness); err != nil {
		return s.report, err
	}
	if err := setCurrent(s.root, s.generation); err != nil {
		return s.report, fmt.Errorf("commit stored state: %w", err)
	}
	s.releaseSources()
	if err := keepOnly(s.root, []generation{s.generation}); err != nil {
		return s.report, fmt.Errorf("remove earlier state: %w", err)
	}
	return s.report, nil
}

// Close closes this process's descriptors of the maps. They stay pinned.
func (s *Store) Close() error {
	s.releaseSources()
	_ = s.held.Close() // it is nil after a failed Open
	for _, m := range s.replacements {
		_ = m.Close()
	}
	return closeAll(s.maps)
}

func (s *Store) releaseSources() {
	for _, m := range s.migrations {
		_ = m.source.Close()
	}
	for _, m := range s.abandoned {
		_ = m.Close()
	}
	s.migrations, s.abandoned = nil, nil
}

func (s *Store) path() string { return filepath.Join(s.root, s.generation.name()) }
