package format1

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// call runs the control program on the message, and leaves the reply in it.
func (t *Table) call(m *message) error {
	data, _ := binary.Append(nil, binary.NativeEndian, m) // its size is fixed
	status, err := t.control.Run(&ebpf.RunOptions{Data: data, DataOut: data})
	if err != nil {
		return fmt.Errorf("call the flow table of format 1: %w", err)
	}
	if status != 0 {
		return contract.ErrNoFlow
	}
	_, err = binary.Decode(data, binary.NativeEndian, m)
	return err
}

func about(id contract.FlowID, operation uint32) *message {
	return &message{Operation: operation, Slot: uint32(id), Generation: uint32(id >> 32)}
}

var outcomes = [...]contract.Outcome{
	contract.Waiting, contract.Taken, contract.StaysLocalhost, contract.StaysHandshake,
	contract.StaysMSS, contract.StaysOptions, contract.StaysClosing,
}

// Offer asks the old programs to carry a connection that the relay has inherited. It closes no sender's window to drain
// the relay, so a busy connection is handed off only at a quiet moment.
func (t *Table) Offer(id contract.FlowID) (contract.Outcome, error) {
	m := about(id, opOffer)
	if err := t.call(m); err != nil {
		return "", err
	}
	return outcomes[m.Outcome], nil
}

// End lets a flow expire soon.
func (t *Table) End(id contract.FlowID) error { return t.call(about(id, opClose)) }

// Has reports whether the tuple is a leg of a flow.
func (t *Table) Has(tuple bpf.CTuple) bool {
	return t.call(&message{Operation: opFind, Tuple: tuple}) == nil
}

// Each visits the flows that have not expired, with the number of their state.
func (t *Table) Each(visit func(flow *Flow, state uint8)) error {
	var slot uint32
	var record []byte
	entries := t.maps[flowsName].Iterate()
	for entries.Next(&slot, &record) {
		m := message{Operation: opDescribe}
		if _, err := binary.Decode(record, binary.NativeEndian, &m.Flow); err != nil {
			return err
		}
		m.Slot, m.Generation = slot, m.Flow.Generation
		if t.call(&m) == nil {
			visit(&m.Flow, m.State)
		}
	}
	return entries.Err()
}

// Remove makes the old programs forget a flow. The index's entries go too, or its packets would still reach them.
func (t *Table) Remove(flow *Flow) error {
	for _, leg := range flow.Legs {
		// The key is the tuple in one of its two directions.
		_ = t.maps[indexName].Delete(leg)
		leg.Src, leg.Dst, leg.Sport, leg.Dport = leg.Dst, leg.Src, leg.Dport, leg.Sport
		_ = t.maps[indexName].Delete(leg)
	}
	return t.maps[flowsName].Delete(flow.Slot)
}

// Sweep frees the flows that have expired, and reports whether any is left. It also finishes hand-offs, for which it
// calls loosen to turn off conntrack's window check for the tuple after the DNAT.
func (t *Table) Sweep(loosen func(middle *bpf.CTuple) error) (bool, error) {
	var slot uint32
	var record []byte
	var slots []uint32
	for entries := t.maps[flowsName].Iterate(); entries.Next(&slot, &record); {
		slots = append(slots, slot)
	}
	earlier := t.unsettled
	t.unsettled = map[uint32]bool{}
	for _, slot := range slots {
		m := message{Operation: opSweep}
		m.Sweep.Next, m.Sweep.End, m.Sweep.Thorough = slot, slot+1, 1
		if err := t.call(&m); err != nil {
			return true, err
		}
		if m.Sweep.Chore != choreSettle {
			continue
		}
		// Finish a hand-off only in the second sweep that finds it, when the relay has had time to close its sockets.
		t.unsettled[slot] = true
		if earlier[slot] && loosen(&m.Flow.Legs[MiddleLeg]) == nil {
			_ = t.call(&message{Operation: opSettle, Slot: slot, Generation: m.Flow.Generation}) // the flow may be gone
		}
	}
	first, err := t.maps[flowsName].NextKeyBytes(nil)
	return first != nil, err
}

// CloseLane makes the old programs send the new flows of every Service direct. Packets for the old relay pass netfilter
// with the frontend's address, so today's nftables table would DNAT them.
func (t *Table) CloseLane() error {
	_, err := edit(t, servicesName, func(_ uint64, s *service) { s.Direct = true })
	return err
}

// StandBy keeps the old programs from starting a flow in the place of one that has ended.
func (t *Table) StandBy() error { return t.editSettings(func(s *settings) { s.StandingBy = true }) }

// Dismiss ends the UDP flows to each endpoint for which keepsFlows returns false.
func (t *Table) Dismiss(keepsFlows func(bpf.CMemberKey) bool) error {
	changed, err := edit(t, membersName, func(key bpf.CMemberKey, m *member) {
		m.KeepsFlows = m.KeepsFlows && keepsFlows(key)
	})
	if !changed {
		return err
	}
	return errors.Join(err, t.editSettings(func(s *settings) { s.Epoch++ }))
}

func (t *Table) editSettings(change func(*settings)) error {
	var s settings
	if err := t.maps[settingsName].Lookup(uint32(0), &s); err != nil {
		return fmt.Errorf("read the settings of format 1: %w", err)
	}
	change(&s)
	return t.maps[settingsName].Put(uint32(0), &s)
}

// edit applies a change to every entry of the map inside holder, a map of maps, and reports whether any entry changed.
func edit[K, V comparable](t *Table, holder string, change func(K, *V)) (changed bool, err error) {
	var m *ebpf.Map
	if err := t.maps[holder].Lookup(uint32(0), &m); err != nil {
		return false, fmt.Errorf("open %s of format 1: %w", holder, err)
	}
	defer m.Close()
	var key K
	var value V
	edits := map[K]V{}
	entries := m.Iterate()
	for entries.Next(&key, &value) {
		edited := value
		change(key, &edited)
		if edited != value {
			edits[key] = edited
		}
	}
	err = entries.Err()
	for key, value := range edits {
		err = errors.Join(err, m.Put(&key, &value))
	}
	return len(edits) > 0, err
}
