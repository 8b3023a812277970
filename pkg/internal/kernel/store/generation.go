package store

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// bpffs allows no dot in a name. No map can be named like programsDir, which is
// not a C identifier.
const (
	mapsDir     = "maps"
	currentLink = "current"
	nextLink    = "next"
	programsDir = "pinned-programs"
)

type generation struct {
	sequence, version int
}

func (g generation) name() string         { return fmt.Sprintf("%d-v%d", g.sequence, g.version) }
func (g generation) buildingName() string { return fmt.Sprintf("%d-building", g.sequence) }

func parseGeneration(name string) (g generation, ok bool) {
	_, err := fmt.Sscanf(name, "%d-v%d", &g.sequence, &g.version)
	return g, err == nil && g.name() == name
}

func readCurrent(root string) (g generation, ok bool, err error) {
	name, err := os.Readlink(filepath.Join(root, currentLink))
	if errors.Is(err, fs.ErrNotExist) {
		return g, false, nil
	}
	g, ok = parseGeneration(name)
	return g, ok, err
}

func setCurrent(root string, g generation) error {
	next := filepath.Join(root, nextLink)
	if err := os.RemoveAll(next); err != nil {
		return err
	}
	if err := os.Symlink(g.name(), next); err != nil {
		return err
	}
	return os.Rename(next, filepath.Join(root, currentLink))
}

// survey returns the generations that may hold live entries, newest first. Besides the current one, those are the ones
// whose daemon attached its programs and died before it could commit. It removes the rest, except any that a running
// daemon has yet to commit, and also returns the highest sequence number that is left.
func survey(root string) (live []generation, highest int, err error) {
	current, committed, err := readCurrent(root)
	if err != nil {
		return nil, 0, err
	}
	entries, err := os.ReadDir(root)
	if err != nil {
		return nil, 0, err
	}
	var complete, kept []generation
	for _, entry := range entries {
		if g, ok := parseGeneration(entry.Name()); ok && (!committed || g.sequence >= current.sequence) {
			complete = append(complete, g)
		}
	}
	slices.SortFunc(complete, func(a, b generation) int { return cmp.Compare(a.sequence, b.sequence) })

	inherited := map[ebpf.MapID]bool{}
	for _, g := range complete {
		path := filepath.Join(root, g.name())
		own, err := mapIDs(path, inherited)
		if err != nil {
			return nil, 0, err
		}
		keep := committed && g == current
		if !keep && len(own) > 0 {
			if keep, err = inUse(path, own); err != nil {
				return nil, 0, err
			}
		}
		if keep || isHeld(path) {
			kept, highest = append(kept, g), g.sequence
		}
		if keep {
			live = append(live, g)
			for _, id := range own {
				inherited[id] = true
			}
		}
	}
	slices.Reverse(live)
	return live, highest, keepOnly(root, kept)
}

// hold takes a shared lock on a generation's directory, for as long as the file stays open.
func hold(path string) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_SH); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

func isHeld(path string) bool {
	dir, err := os.Open(path)
	if err != nil {
		return false
	}
	defer dir.Close()
	return errors.Is(unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// mapIDs lists the maps that are pinned in path, less those in except.
func mapIDs(path string, except map[ebpf.MapID]bool) ([]ebpf.MapID, error) {
	pinned, err := loadMaps(path)
	if err != nil {
		return nil, err
	}
	var ids []ebpf.MapID
	for _, m := range pinned {
		if id := idOf(m); !except[id] {
			ids = append(ids, id)
		}
	}
	return ids, closeAll(pinned)
}

// inUse reports whether any program uses one of the maps, not counting the programs pinned in path. The generation's
// daemon is gone, so such a program can only still be loaded because it is attached to a hook.
func inUse(path string, ids []ebpf.MapID) (bool, error) {
	pinned, err := loadPrograms(path)
	if err != nil {
		return false, err
	}
	ignored := map[ebpf.ProgramID]bool{}
	for _, program := range pinned {
		if info, err := program.Info(); err == nil {
			id, _ := info.ID()
			ignored[id] = true
		}
		_ = program.Close()
	}
	for id := ebpf.ProgramID(0); ; {
		id, err = ebpf.ProgramGetNextID(id)
		if errors.Is(err, fs.ErrNotExist) {
			return false, nil
		}
		if err != nil {
			return false, fmt.Errorf("list programs: %w", err)
		}
		if !ignored[id] && slices.ContainsFunc(mapsOfProgram(id),
			func(m ebpf.MapID) bool { return slices.Contains(ids, m) }) {
			return true, nil
		}
	}
}

// mapsOfProgram returns nothing for a program that has just been unloaded.
func mapsOfProgram(id ebpf.ProgramID) []ebpf.MapID {
	program, err := ebpf.NewProgramFromID(id)
	if err != nil {
		return nil
	}
	defer func() { _ = program.Close() }()
	info, err := program.Info()
	if err != nil {
		return nil
	}
	ids, _ := info.MapIDs()
	return ids
}

func keepOnly(root string, keep []generation) error {
	entries, err := os.ReadDir(root)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		g, ok := parseGeneration(entry.Name())
		if entry.Name() == currentLink || ok && slices.Contains(keep, g) {
			continue
		}
		if err := os.RemoveAll(filepath.Join(root, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}
