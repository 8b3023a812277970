package hostcheck

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/xtables"
)

const (
	// restFactor limits reading the rules to a twentieth of the time: a reading may start only 20 times the last one's
	// duration after that one began. So up to 50 ms a reading, a caller that comes each second always gets fresh
	// results.
	restFactor = 20
	// summaryLife is how long an unchanged summary is taken to mean an unchanged legacy table. The summary has only
	// sizes and offsets, so it misses a rule that is replaced by another of the same size.
	summaryLife = 10 * time.Second
)

var nodeRules = ruleWatch{now: time.Now}

// WatchFirewall is ReadFirewall for a caller that comes each second, always in the same network namespace. It reads
// rules only when they may have changed.
func WatchFirewall() (*Firewall, error) { return nodeRules.firewall() }

// ruleWatch remembers the last reading of nftables and of each legacy table.
type ruleWatch struct {
	now func() time.Time

	mu     sync.Mutex
	nft    reading[uint32]
	legacy map[xtables.Table]reading[xtables.Summary]
	// disturbed holds the previous reading's findings if a transaction ran during the latest, which may then have missed
	// some.
	disturbed Firewall
}

// reading is what was found in one version of some rules. The zero value makes the next call read them.
type reading[V comparable] struct {
	version      V
	found        Firewall
	began, ended time.Time
}

func (r reading[V]) rested(now time.Time) bool {
	return now.Sub(r.began) >= restFactor*r.ended.Sub(r.began)
}

func (w *ruleWatch) firewall() (*Firewall, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.updateNftables(); err != nil {
		return nil, fmt.Errorf("read nftables: %w", err)
	}
	if err := w.updateLegacy(); err != nil {
		return nil, fmt.Errorf("read iptables-legacy: %w", err)
	}
	readings := []*Firewall{&w.nft.found, &w.disturbed}
	for _, table := range w.legacy {
		readings = append(readings, &table.found)
	}
	return merge(readings...), nil
}

func (w *ruleWatch) updateNftables() error {
	s, generation, err := openNftables()
	if errors.Is(err, errNoNftables) {
		return nil
	}
	if err != nil {
		return err
	}
	defer s.close()
	began := w.now()
	if generation == w.nft.version || !w.nft.rested(began) {
		return nil
	}
	var found Firewall
	if err := found.addNftChains(s); err != nil {
		return err
	}
	after, err := s.generation()
	if err != nil {
		return err
	}
	// A dump can skip rules if a transaction runs meanwhile. In that case keep reporting the previous findings too,
	// until the next reading.
	w.disturbed = Firewall{}
	if after != generation {
		w.disturbed = w.nft.found
	}
	w.nft = reading[uint32]{generation, found, began, w.now()}
	return nil
}

func (w *ruleWatch) updateLegacy() error {
	tables, err := xtables.Tables()
	if err != nil {
		return err
	}
	readings := make(map[xtables.Table]reading[xtables.Summary], len(tables))
	for _, table := range tables {
		if readings[table], err = w.reread(table, w.legacy[table]); err != nil {
			return err
		}
	}
	w.legacy = readings
	return nil
}

// reread returns last, unless it is time for a new reading of the table.
func (w *ruleWatch) reread(table xtables.Table, last reading[xtables.Summary]) (reading[xtables.Summary], error) {
	version, err := table.Summary()
	began := w.now()
	trusted := version == last.version && began.Sub(last.began) < summaryLife
	if err != nil || trusted || !last.rested(began) {
		return last, err
	}
	var found Firewall
	version, err = found.addLegacyTable(table)
	return reading[xtables.Summary]{version, *merge(&found), began, w.now()}, err
}
