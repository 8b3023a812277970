// Package fake stands in for eBPF in the relay's unit tests, which then need no root.
package fake

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// Kernel is a contract.Kernel with a flow table in memory. It sends no packet, and is for one goroutine.
type Kernel struct {
	Flows map[contract.FlowID]contract.Flow
	// Calls has a line for each call that moves a flow on. It names endpoints A, B and so on in the
	// order of their first use, since the relay picks at random.
	Calls []string
	// Failures holds the cause of each failed dial that the relay has reported.
	Failures []contract.Cause
	// AimErr, if set, is returned by each Dial and Connect. Fate is what Progress returns.
	AimErr error
	Fate   contract.Progress
	// SYN is the header that each Dial must bring.
	SYN contract.Header
	// Pins has each client's endpoint, for whichever port.
	Pins map[netip.Addr]netip.AddrPort

	named []netip.AddrPort
}

var _ contract.Kernel = (*Kernel)(nil)

// New returns a Kernel without flows, whose SYNs go unanswered.
func New() *Kernel {
	return &Kernel{
		Flows: map[contract.FlowID]contract.Flow{}, Pins: map[netip.Addr]netip.AddrPort{}, Fate: contract.Unanswered,
	}
}

// NameOf returns the letter that Calls has for an endpoint, and gives it the next one if it has none.
func (k *Kernel) NameOf(endpoint netip.AddrPort) rune {
	if !slices.Contains(k.named, endpoint) {
		k.named = append(k.named, endpoint)
	}
	return 'A' + rune(slices.Index(k.named, endpoint))
}

// note records a call about a flow, and applies edit to that flow unless edit is nil.
func (k *Kernel) note(id contract.FlowID, call string, edit func(*contract.Flow)) (contract.Flow, error) {
	flow, found := k.Flows[id]
	if !found {
		return flow, contract.ErrNoFlow
	}
	if edit != nil {
		edit(&flow)
	}
	k.Flows[id], k.Calls = flow, append(k.Calls, call)
	return flow, nil
}

func (k *Kernel) noteOnly(id contract.FlowID, call string) error {
	_, err := k.note(id, call, nil)
	return err
}

func (k *Kernel) aim(id contract.FlowID, call string, endpoint netip.AddrPort) (contract.Flow, error) {
	if k.AimErr != nil {
		return k.Flows[id], k.AimErr
	}
	return k.note(id, call, func(flow *contract.Flow) {
		flow.Endpoint, flow.Attempt, flow.Held = endpoint, flow.Attempt+1, false
	})
}

// Find implements contract.Table.
func (k *Kernel) Find(_ model.Protocol, from, to netip.AddrPort) (contract.Flow, error) {
	for _, flow := range k.Flows {
		if flow.Client == from && flow.Frontend == to || flow.Client == to && flow.Frontend == from {
			return flow, nil
		}
	}
	return contract.Flow{}, contract.ErrNoFlow
}

// Connect implements contract.Table.
func (k *Kernel) Connect(flow *contract.Flow, endpoint netip.AddrPort) error {
	aimed, err := k.aim(flow.ID, fmt.Sprintf("connect %c", k.NameOf(endpoint)), endpoint)
	if err == nil {
		*flow = aimed
	}
	return err
}

// Dial implements contract.Handshakes.
func (k *Kernel) Dial(id contract.FlowID, syn *contract.Header, attempt contract.Attempt) (contract.Flow, error) {
	call := fmt.Sprintf("%c for %s", k.NameOf(attempt.Endpoint), attempt.Timeout)
	if attempt.Last {
		call = "last " + call
	}
	if *syn != k.SYN {
		call += " with another SYN"
	}
	return k.aim(id, call, attempt.Endpoint)
}

// Offer implements contract.Table. The kernel takes every flow at once.
func (k *Kernel) Offer(id contract.FlowID, _ contract.Drain) (contract.Outcome, error) {
	_, err := k.note(id, "hand off", func(flow *contract.Flow) { flow.InKernel = true })
	return contract.Taken, err
}

// Hold implements contract.Handshakes.
func (k *Kernel) Hold(id contract.FlowID, _ time.Duration) (contract.Flow, error) {
	return k.note(id, "hold", func(flow *contract.Flow) { flow.Endpoint, flow.Held = netip.AddrPort{}, true })
}

// SendDirect implements contract.Handshakes.
func (k *Kernel) SendDirect(id contract.FlowID, held *contract.Header, why contract.Diversion) error {
	call := [...]string{contract.Undiverted: "direct", contract.RelayFull: "full", contract.TooManyHeld: "too many"}[why]
	if held != nil {
		call += " with its segment"
	}
	return k.noteOnly(id, call)
}

// Pinned implements contract.Pins.
func (k *Kernel) Pinned(_ model.PortID, client netip.Addr) (netip.AddrPort, bool) {
	return k.Pins[client], k.Pins[client].IsValid()
}

// Pin implements contract.Pins.
func (k *Kernel) Pin(_ model.PortID, client netip.Addr, endpoint netip.AddrPort) error {
	k.Pins[client] = endpoint
	return nil
}

// ReportDial implements contract.Reports.
func (k *Kernel) ReportDial(_ contract.FlowID, _ netip.AddrPort, cause contract.Cause) {
	k.Failures = append(k.Failures, cause)
}
