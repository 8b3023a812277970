package store

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// migration copies one map into another while programs write to both: the old
// ones to the source until they are swapped out, then the new ones to the target.
// It remembers what it copied, so that a later run carries over only what the
// old programs changed, and undoes nothing that the new ones did.
type migration struct {
	conversion
	name string
	// copied holds what the last run saw, by the key in the source.
	copied map[string]*copiedEntry
	// written holds the keys that were put in the target. It is kept only if the key's layout changes, when two source
	// keys may convert to the same one.
	written map[string]bool
	runs    int
}

type copiedEntry struct {
	// key and value are in the target's layout, and original in the source's.
	key, value, original []byte
	state                entryState
	run                  int
}

type entryState uint8

const (
	entryLost entryState = iota
	entryCopied
	entrySuperseded
)

func newMigration(name string, source, target *ebpf.Map) (*migration, error) {
	c, err := newConversion(source, target)
	if err != nil {
		return nil, err
	}
	if c.source.Map, err = source.Clone(); err != nil {
		return nil, err
	}
	return &migration{conversion: c, name: name, copied: map[string]*copiedEntry{}, written: map[string]bool{}}, nil
}

func (m *migration) run() error {
	m.runs++
	if err := m.source.each(m.carry); err != nil {
		return err
	}
	for sourceKey, entry := range m.copied {
		if entry.run == m.runs {
			continue
		}
		delete(m.copied, sourceKey)
		if err := m.retire(entry); err != nil {
			return fmt.Errorf("delete entry: %w", err)
		}
	}
	return nil
}

func (m *migration) carry(sourceKey, sourceValue []byte) error {
	entry := m.copied[string(sourceKey)]
	if entry == nil {
		entry = &copiedEntry{}
		m.copied[string(sourceKey)] = entry
	}
	entry.run = m.runs
	// Skip an entry that is unchanged since the last run. A flow that starts during a run may be missed until the next,
	// so later runs must be quick.
	if entry.state != entryLost && bytes.Equal(entry.original, sourceValue) {
		return nil
	}
	key, value, ok := m.convert(sourceKey, sourceValue)
	if !ok {
		return nil
	}
	base := entry.value
	entry.key, entry.value, entry.original = key, value, value
	if !bytes.Equal(value, sourceValue) {
		entry.original = bytes.Clone(sourceValue)
	}
	switch {
	case entry.state == entryLost:
		return m.insert(entry)
	case entry.state == entryCopied && !bytes.Equal(base, value):
		return m.merge(key, base, value)
	}
	return nil
}

func (m *migration) insert(entry *copiedEntry) error {
	err := m.target.insert(entry.key, entry.value)
	switch {
	case err == nil:
		entry.state = entryCopied
		if !m.keys.verbatim {
			m.written[string(entry.key)] = true
		}
	case errors.Is(err, unix.EEXIST):
		// If this migration wrote the key, two source keys have converted to the same one, and this entry is lost.
		// Otherwise the new programs wrote it, and their value wins.
		if !m.written[string(entry.key)] {
			entry.state = entrySuperseded
		}
	case errors.Is(err, unix.E2BIG), errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EINVAL):
		// The entry stays counted as lost: the new map is too small, or an LPM trie's prefix is too long for the new
		// key.
	default:
		return fmt.Errorf("write entry: %w", err)
	}
	return nil
}

// merge gives the target each field that changed from base to value in the
// source, unless it has changed in the target as well.
func (m *migration) merge(key, base, value []byte) error {
	present, err := m.target.get(key)
	if present == nil || err != nil {
		return err
	}
	if bytes.Equal(present, base) {
		present = value
	} else {
		for at := 0; at < len(value); at += m.target.stride {
			for _, f := range m.target.value.fields {
				if f.read(present[at:]) == f.read(base[at:]) {
					f.write(present[at:], f.read(value[at:]))
				}
			}
		}
	}
	if err := m.target.put(key, present, unix.BPF_EXIST); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("update entry: %w", err)
	}
	return nil
}

// retire deletes the copy of an entry that has left the source, unless the new
// programs have written to it.
func (m *migration) retire(entry *copiedEntry) error {
	if entry.state != entryCopied {
		return nil
	}
	present, err := m.target.get(entry.key)
	if err != nil || !bytes.Equal(present, entry.value) {
		return err
	}
	if err := m.target.remove(entry.key); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

func (m *migration) outcome(witness Witness) (migrated, lost int, err error) {
	for _, entry := range m.copied {
		switch entry.state {
		case entryCopied:
			migrated++
		case entryLost:
			lost++
			if entry.value != nil {
				witness(m.name, entry.value)
			}
		case entrySuperseded:
		}
	}
	if isLRU(m.target.Type()) {
		// An insert into a full LRU map succeeds and silently evicts another entry, so count what is really there.
		kept, err := countEntries(m.target.Map)
		if err != nil {
			return 0, 0, err
		}
		evicted := max(migrated-kept, 0)
		migrated, lost = migrated-evicted, lost+evicted
	}
	return migrated, lost, nil
}
