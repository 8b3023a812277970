package store

import "fmt"

// Report says what became of the state that Open found.
type Report struct {
	// Found is the highest version that was stored, or 0 on a first start.
	Found int
	// Newer is true when that was above ours, so that its entries were given up.
	Newer bool
	// Migrated and Lost count entries by map. Maps that were reused or made for
	// the first time appear in neither.
	Migrated, Lost map[string]int
}

// A Witness is shown the value of each lost entry, in this release's layout as far
// as the names of its fields match. The value is valid during the call.
type Witness func(name string, value []byte)

func (s *Store) count(witness Witness) error {
	if witness == nil {
		witness = func(string, []byte) {}
	}
	for _, m := range s.migrations {
		migrated, lost, err := m.outcome(witness)
		if err != nil {
			return fmt.Errorf("count map %s: %w", m.name, err)
		}
		s.report.Migrated[m.name] += migrated
		s.noteLost(m.name, lost)
	}
	for _, m := range s.abandoned {
		// A later release may use a kind of map that this one cannot list, and
		// that must not stop a rollback.
		if entries, err := s.countAbandoned(m, witness); err == nil {
			s.noteLost(m.name, entries)
		}
	}
	return nil
}

func (s *Store) countAbandoned(m namedMap, witness Witness) (entries int, err error) {
	ours, known := s.maps[m.name]
	if !known || !holdsData(m.Type()) {
		return countEntries(m.Map)
	}
	reading, err := newConversion(m.Map, ours)
	if err != nil {
		return 0, err
	}
	err = reading.source.each(func(_, sourceValue []byte) error {
		entries++
		if value, ok := reading.convertValue(sourceValue); ok {
			witness(m.name, value)
		}
		return nil
	})
	return entries, err
}

func (s *Store) noteLost(name string, entries int) {
	if entries > 0 {
		s.report.Lost[name] += entries
	}
}
