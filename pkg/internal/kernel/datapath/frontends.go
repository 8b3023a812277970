package datapath

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// claim records that a Service port asks for a frontend. Users choose external IPs, so several Services may ask for the
// same one.
type claim struct {
	kind    model.FrontendKind
	service model.ServiceName
	port    model.PortID
}

// compare puts the winner first, in an order that every node agrees on.
func (c claim) compare(other claim) int {
	return cmp.Or(cmp.Compare(c.kind, other.kind), cmp.Compare(c.service.Namespace, other.service.Namespace),
		cmp.Compare(c.service.Name, other.service.Name), cmp.Compare(c.port, other.port))
}

func frontendKey(protocol model.Protocol, addr netip.AddrPort) bpf.CFrontendKey {
	return bpf.CFrontendKey{Address: toAddress(addr.Addr()), Port: addr.Port(), Protocol: uint16(protocol)}
}

func claimOf(port *model.Port, frontend model.Frontend) (bpf.CFrontendKey, claim) {
	return frontendKey(port.Key.Protocol, frontend.Addr), claim{frontend.Kind, port.Key.Service, port.Key.ID()}
}

// claimFrontends records the Service's claims and writes its frontends. conflict describes the first frontend that went
// to another Service, and err a failed write.
func (w *Writer) claimFrontends(service *model.Service) (conflict, err error) {
	for i := range service.Ports {
		port := &service.Ports[i]
		for _, frontend := range port.Frontends {
			key, c := claimOf(port, frontend)
			if at, known := slices.BinarySearchFunc(w.claims[key], c, claim.compare); !known {
				w.claims[key] = slices.Insert(w.claims[key], at, c)
				w.countUse(key.Address, c.kind, 1)
			}
			if err := w.refreshFrontend(key); err != nil {
				return nil, err
			}
			if winner := w.claims[key][0].service; winner != service.Name && conflict == nil {
				conflict = fmt.Errorf("%w on %s %s, which belongs to %s", model.ErrUnservable, port.Key.Protocol,
					frontend.Addr, winner)
			}
		}
	}
	for _, addr := range service.Foreign {
		if err := w.setForeign(toAddress(addr), service.Name, true); err != nil {
			return nil, err
		}
	}
	return conflict, nil
}

// releaseFrontends withdraws the claims that old has and current does not.
func (w *Writer) releaseFrontends(old, current *model.Service) error {
	for i := range old.Ports {
		port := &old.Ports[i]
		kept := findPort(current, port.Key).Frontends
		for _, frontend := range port.Frontends {
			if slices.Contains(kept, frontend) {
				continue
			}
			key, c := claimOf(port, frontend)
			if at, known := slices.BinarySearchFunc(w.claims[key], c, claim.compare); known {
				w.claims[key] = slices.Delete(w.claims[key], at, at+1)
				w.countUse(key.Address, c.kind, -1)
			}
			if err := w.refreshFrontend(key); err != nil {
				return err
			}
		}
	}
	for _, addr := range old.Foreign {
		if err := w.setForeign(toAddress(addr), old.Name, slices.Contains(current.Foreign, addr)); err != nil {
			return err
		}
	}
	return nil
}

func (w *Writer) refreshFrontend(key bpf.CFrontendKey) (err error) {
	if claims := w.claims[key]; len(claims) > 0 {
		w.touched.frontends[key] = true
		err = w.frontends.set(key, bpf.CFrontend{PortId: uint64(claims[0].port), Kind: uint32(claims[0].kind)})
	} else {
		delete(w.claims, key)
		w.noteFrontendGone(key)
		err = w.frontends.remove(key)
	}
	if err != nil {
		return err
	}
	return w.refreshAddress(key.Address)
}

func (w *Writer) noteFrontendGone(key bpf.CFrontendKey) {
	w.touched.frontends[key] = true
	if model.Protocol(key.Protocol) == model.UDP {
		w.goneUDP[key] = true
	}
}
