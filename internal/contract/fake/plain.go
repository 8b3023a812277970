package fake

import (
	"net/netip"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// These methods of contract.Kernel are only noted, or have one fixed answer.

//revive:disable:exported

func (k *Kernel) Close(id contract.FlowID) error { return k.noteOnly(id, "close") }
func (k *Kernel) GiveUp(id contract.FlowID, _ *contract.Header) error {
	return k.noteOnly(id, "give up")
}
func (k *Kernel) Splice(id contract.FlowID, _ *contract.Header) error {
	return k.noteOnly(id, "splice")
}
func (k *Kernel) Refuse(id contract.FlowID, _ *contract.Header) error {
	return k.noteOnly(id, "refuse")
}
func (k *Kernel) ReportGivingUp(id contract.FlowID)          { _ = k.noteOnly(id, "report") }
func (k *Kernel) Progress(contract.FlowID) contract.Progress { return k.Fate }

func (k *Kernel) Admit(id contract.FlowID, _ *contract.Header, _, _ netip.AddrPort) error {
	return k.noteOnly(id, "admit")
}

func (*Kernel) Branch(*contract.Flow, netip.AddrPort) (contract.Flow, error) {
	return contract.Flow{}, contract.ErrFull
}

func (*Kernel) Draw(model.PortID, model.Set, netip.Addr, netip.AddrPort) (netip.AddrPort, bool) {
	return netip.AddrPort{}, false
}

func (*Kernel) HandshakeEvents() int                                          { return -1 }
func (*Kernel) NextHandshake(*contract.Handshake) bool                        { return false }
func (*Kernel) ClientConfirmed(contract.FlowID) (bool, error)                 { return true, nil }
func (*Kernel) ClientWaits(contract.FlowID) bool                              { return true }
func (*Kernel) RescueOverdue()                                                {}
func (*Kernel) Avoid(model.PortID, netip.AddrPort, netip.Addr, time.Duration) {}
func (*Kernel) UseFrames(int)                                                 {}
func (*Kernel) Steer(model.Family, contract.Sockets) error                    { return nil }
func (*Kernel) Beat(time.Duration)                                            {}
func (*Kernel) SetBehind(bool)                                                {}
