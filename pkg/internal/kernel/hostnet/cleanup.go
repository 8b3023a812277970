package hostnet

import (
	"errors"
	"os"

	"github.com/vishvananda/netlink"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Cleanup removes the attachments, links, rules and routes of any release of
// sluice. It carries on past a failure.
func Cleanup(pinDir string) error {
	k, err := openKernel()
	if err != nil {
		return err
	}
	defer k.close()
	p := pinsIn(pinDir)
	// Detach the programs first, so that they redirect no packet to a link or a route that is being removed.
	errs := []error{removeFilters(k, p), removePins(p), k.removeFormat1(p)}
	for _, family := range model.Families() {
		errs = append(errs, k.deleteRoutes(family, func(netlink.Route) bool { return true }))
	}
	return errors.Join(append(errs, k.deleteVeth(RelayLink))...)
}

func removeFilters(k *kernel, p pins) error {
	filters := &clsact{kernel: k, pins: p}
	hooks, err := filters.attached()
	errs := []error{err}
	for _, h := range hooks {
		errs = append(errs, filters.detach(h))
	}
	return errors.Join(errs...)
}

func removePins(p pins) error {
	entries, err := p.list()
	errs := []error{err}
	for _, entry := range entries {
		errs = append(errs, unpin(p.path(entry.Name())))
	}
	return errors.Join(append(errs, os.RemoveAll(string(p)))...)
}
