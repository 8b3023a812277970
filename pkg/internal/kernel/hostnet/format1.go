package hostnet

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// Releases with format 1 sent packets through a veth pair on the node, and delivered
// them by routing rules, two routing tables and a socket lookup program. Their flows
// need all of these after an upgrade, so a Host leaves them alone until RemoveFormat1.
const (
	format1Link, format1Peer = "sluice0", "sluice1"
	format1LookupPin         = "lookup"
)

// format1Address is on format1Link, and is not an address that the node serves on.
var format1Address = netip.MustParseAddr("127.255.255.254")

func (d *device) isFormat1() bool {
	return d != nil && d.kind == "veth" && (d.Name == format1Link || d.Name == format1Peer)
}

// isFormat1Route reports whether a route with RouteProtocol is one of format 1's. That release could use any table but
// main and local, which are the only two that this one uses.
func isFormat1Route(route netlink.Route) bool {
	return route.Table != unix.RT_TABLE_MAIN && route.Table != unix.RT_TABLE_LOCAL
}

// Format1Present reports whether the node has anything that RemoveFormat1 would remove.
func Format1Present(pinDir string) (bool, error) {
	_, err := os.Stat(pinsIn(pinDir).path(format1LookupPin))
	if !errors.Is(err, fs.ErrNotExist) {
		return err == nil, err
	}
	k, err := openKernel()
	if err != nil {
		return false, err
	}
	defer k.close()
	ends, err := k.format1Ends()
	if err != nil || len(ends) > 0 {
		return len(ends) > 0, err
	}
	for _, family := range model.Families() {
		rules, rulesErr := k.format1Rules(family)
		routes, routesErr := k.ourRoutes(family)
		if len(rules) > 0 || slices.ContainsFunc(routes, isFormat1Route) {
			return true, nil
		}
		if err := errors.Join(rulesErr, routesErr); err != nil {
			return false, err
		}
	}
	return false, nil
}

// RemoveFormat1 removes what only the flows of format 1 need. It may be called
// again, and whether or not the Host is attached.
func (h *Host) RemoveFormat1() error {
	h.work.Lock()
	defer h.work.Unlock()
	// The node's own clients get today's routes before they lose format 1's.
	if keeper := h.work.keeper; keeper != nil {
		keeper.format1Ended = true
		h.record(keeper, keeper.pass(changes{routing: true}))
	}
	k, err := openKernel()
	if err != nil {
		return err
	}
	defer k.close()
	return k.removeFormat1(pinsIn(h.options.PinDir))
}

// removeFormat1 carries on past a failure.
func (k *kernel) removeFormat1(p pins) error {
	errs := []error{unpin(p.path(format1LookupPin))}
	for _, family := range model.Families() {
		errs = append(errs, k.deleteFormat1Rules(family), k.deleteRoutes(family, isFormat1Route))
	}
	ends, err := k.format1Ends()
	errs = append(errs, err)
	for _, end := range ends {
		errs = append(errs, p.forgetLink(end.Index), k.deleteVeth(end.Name))
	}
	return errors.Join(errs...)
}

func (k *kernel) format1Ends() (ends []*device, err error) {
	for _, name := range [...]string{format1Link, format1Peer} {
		link, err := k.LinkByName(name)
		if nlquery.IsGone(err) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("read link %s: %w", name, err)
		}
		if end := newDevice(link); end.isFormat1() {
			ends = append(ends, end)
		}
	}
	return ends, nil
}

// format1Rules lists the rules of sluice's protocol. No later format gives the node any.
func (k *kernel) format1Rules(family model.Family) ([]netlink.Rule, error) {
	af := nlquery.AddressFamily(family)
	rules, err := nlquery.Dump("routing rules", func() ([]netlink.Rule, error) { return k.RuleList(af) })
	if errors.Is(err, unix.EAFNOSUPPORT) {
		return nil, nil
	}
	return slices.DeleteFunc(rules, func(r netlink.Rule) bool { return r.Protocol != RouteProtocol || r.Family != af }), err
}

func (k *kernel) deleteFormat1Rules(family model.Family) error {
	rules, err := k.format1Rules(family)
	errs := []error{err}
	for i := range rules {
		err := k.RuleDel(&rules[i])
		if err != nil && !errors.Is(err, unix.ENOENT) {
			errs = append(errs, fmt.Errorf("delete routing rule %d: %w", rules[i].Priority, err))
		}
	}
	return errors.Join(errs...)
}
