package store

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
)

func loadMaps(generationPath string) (map[string]*ebpf.Map, error) {
	return loadPins(generationPath, ebpf.LoadPinnedMap)
}

func loadPrograms(generationPath string) (map[string]*ebpf.Program, error) {
	path := filepath.Join(generationPath, programsDir)
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return map[string]*ebpf.Program{}, nil // its removal was cut short
	}
	return loadPins(path, ebpf.LoadPinnedProgram)
}

func loadPins[T io.Closer](path string, load func(string, *ebpf.LoadPinOptions) (T, error)) (map[string]T, error) {
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	objects := map[string]T{}
	for _, entry := range entries {
		if !entry.Type().IsRegular() {
			continue
		}
		pin := filepath.Join(path, entry.Name())
		object, err := load(pin, nil)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("open %s: %w", pin, err), closeAll(objects))
		}
		objects[entry.Name()] = object
	}
	return objects, nil
}

func closeAll[T io.Closer](objects map[string]T) error {
	var errs []error
	for _, object := range objects {
		errs = append(errs, object.Close())
	}
	return errors.Join(errs...)
}

// pinMap pins a clone of m, because the library's Pin would move any pin that m already has instead of adding one.
func pinMap(m *ebpf.Map, path string) error {
	clone, err := m.Clone()
	if err != nil {
		return err
	}
	return errors.Join(clone.Pin(path), clone.Close())
}

// idOf cannot fail on an open map in any supported kernel.
func idOf(m *ebpf.Map) ebpf.MapID {
	info, _ := readMapInfo(m)
	return ebpf.MapID(info.id)
}
