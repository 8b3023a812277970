package nftables

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// checkInterval is how often the markers are looked up, and a failed repair is tried again. The markers must be
	// polled, because the kernel sends no event for the IPv4 routes that it deletes when their link goes down.
	checkInterval = 250 * time.Millisecond
	// maxAnnounced is the most elements that a transaction may have while the Table is subscribed to nf_tables events.
	// If anyone is subscribed, the kernel allocates a page for each element's event, and holds them all until the
	// transaction ends.
	maxAnnounced = 2048
)

// Watch puts the table back, as of the last Commit, when another program changes it, and likewise the markers while
// the table is active. It calls restored after each repair, and returns nil when ctx ends. Changes made since the
// first Commit are noticed even if they came before the call.
//
// Only one Watch may run at a time. Another process's Table counts as another program.
func (t *Table) Watch(ctx context.Context, restored func()) error {
	defer t.stopListening()
	for ctx.Err() == nil {
		damaged, err := t.events.wait(ctx, checkInterval)
		if err != nil {
			return fmt.Errorf("watch nftables: %w", err)
		}
		if t.repair(ctx, damaged) {
			restored()
		}
	}
	return nil
}

// stopListening unsubscribes from events, which would make it costly for a successor to replace the whole table (see
// maxAnnounced). Changes go unnoticed from then on, so the next commit replaces the table.
func (t *Table) stopListening() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.subscribed && !t.closed && t.events.unsubscribe() == nil {
		t.subscribed, t.inStep = false, false
	}
}

// repair reports whether it put anything back.
func (t *Table) repair(ctx context.Context, damaged bool) (repaired bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.inStep = t.inStep && !damaged
	if ctx.Err() != nil || t.closed {
		return false
	}
	failing := t.tableErr != nil || t.markerErr != nil
	switch {
	case t.inStep || !t.contents.committed:
	case damaged:
		repaired = t.replace() == nil
	default:
		repaired = t.rewrite() == nil
	}
	if t.active {
		var added bool
		added, t.markerErr = addMarkers(t.routes)
		repaired = repaired || added
	}
	switch err := errors.Join(t.tableErr, t.markerErr); {
	case err != nil && !failing:
		t.log.Error("the nftables table is not in place", "error", err)
	case repaired:
		t.log.Warn("restored the nftables table or its marker routes")
	}
	return repaired
}

// apply commits a transaction, and leaves the Table subscribed to events, so that Watch notices later changes by
// others.
func (t *Table) apply(b *batch) error {
	if b.elements > maxAnnounced {
		return t.applyUnannounced(b)
	}
	if !t.subscribed {
		if err := t.events.subscribe(); err != nil {
			return fmt.Errorf("subscribe to events: %w", err)
		}
		t.subscribed = true
	}
	return t.socket.commit(b)
}

// applyUnannounced unsubscribes from events for the length of a large transaction. If the ruleset's generation has
// risen by more than one afterwards, another program committed unnoticed, and may have damaged the table.
func (t *Table) applyUnannounced(b *batch) error {
	before, err := t.socket.generation()
	if err != nil {
		return err
	}
	if err := t.events.unsubscribe(); err != nil {
		return fmt.Errorf("unsubscribe from events: %w", err)
	}
	refused := t.socket.commit(b)
	err = t.events.subscribe()
	t.subscribed = err == nil
	if refused != nil || err != nil {
		return errors.Join(refused, err)
	}
	after, err := t.socket.generation()
	if err != nil || after == before+1 {
		return err
	}
	return t.checkNotFlushed()
}

// checkNotFlushed is a cheap test for a flush: it counts the rules and looks up one element of each set. Reading all
// elements would take longer than writing them, and rewriting the table whenever another program commits is too slow as
// well.
func (t *Table) checkNotFlushed() error {
	surplus, err := t.socket.count(unix.NFT_MSG_GETRULE, unix.NLM_F_DUMP)
	if err != nil {
		return err
	}
	for _, chain := range t.contents.chains() {
		surplus -= len(chain.rules)
	}
	var probes batch
	for _, s := range t.contents.sets {
		s.writeProbe(&probes)
	}
	_, err = t.socket.exchange(&probes)
	if surplus != 0 || errors.Is(err, unix.ENOENT) {
		return errDisturbed
	}
	return err
}

var errDisturbed = errors.New("another program changed it while it was being written")
