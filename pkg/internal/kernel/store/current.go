package store

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/cilium/ebpf"
)

// Errors of OpenCurrent.
var (
	ErrNoState = errors.New("sluice has no state in this network namespace")
	ErrVersion = errors.New("the stored state is of another release")
)

// Current is the committed generation, opened beside a daemon or without one.
type Current struct {
	Maps     map[string]*ebpf.Map
	Programs map[string]*ebpf.Program
}

// OpenCurrent opens the committed generation, if it has the given version. It
// changes nothing.
func OpenCurrent(dir string, version int) (*Current, error) {
	root := filepath.Join(dir, mapsDir)
	for {
		g, ok, err := readCurrent(root)
		switch {
		case err != nil:
			return nil, fmt.Errorf("read stored state: %w", err)
		case !ok:
			return nil, fmt.Errorf("open %s: %w", dir, ErrNoState)
		case g.version != version:
			return nil, fmt.Errorf("%w: it has version %d and this program reads version %d (use the daemon's own binary)",
				ErrVersion, g.version, version)
		}
		current, err := openGeneration(filepath.Join(root, g.name()))
		// A daemon that committed meanwhile may have removed some of the pins.
		if after, _, _ := readCurrent(root); after == g {
			return current, err
		}
		if err == nil {
			_ = current.Close()
		}
	}
}

func openGeneration(path string) (*Current, error) {
	maps, err := loadMaps(path)
	if err != nil {
		return nil, err
	}
	programs, err := loadPrograms(path)
	if err != nil {
		return nil, errors.Join(err, closeAll(maps))
	}
	return &Current{Maps: maps, Programs: programs}, nil
}

// Close releases the maps and programs. They stay pinned.
func (c *Current) Close() error { return errors.Join(closeAll(c.Maps), closeAll(c.Programs)) }
