package hostnet

import (
	"fmt"
	"maps"
	"net"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// LinkReport says what runs on one link's tc hooks.
type LinkReport struct {
	Name string
	// Served is true when the link should have sluice's programs, and Attached
	// when it has them.
	Served, Attached bool
	// Unsupported is true when sluice cannot read the link's kind of header.
	Unsupported bool
	// IngressQdisc is true when the link has the qdisc that excludes clsact.
	IngressQdisc bool
	Others       []Neighbour
}

// Neighbour is a tc program or filter that is not sluice's.
type Neighbour struct {
	// Name is the program's, or the kind of the filter.
	Name string
	// Ahead is true when it runs before sluice's program.
	Ahead bool
}

// Inspect reports on every link, by index. It changes nothing and needs no daemon.
func Inspect(pinDir string) ([]LinkReport, error) {
	k, err := openKernel()
	if err != nil {
		return nil, err
	}
	defer k.close()
	var seen inventory
	if err := seen.readLinks(k); err != nil {
		return nil, err
	}
	if err := seen.readQdiscs(k); err != nil {
		return nil, err
	}
	var reports []LinkReport
	for _, index := range slices.Sorted(maps.Keys(seen.devices)) {
		switch report, err := inspectLink(k, pinsIn(pinDir), &seen, seen.devices[index]); {
		case err == nil:
			reports = append(reports, report)
		case !nlquery.IsGone(err):
			return nil, fmt.Errorf("inspect link %q: %w", report.Name, err)
		}
	}
	return reports, nil
}

// AttachedLinks returns the names of the links that have sluice's programs, apart from loopback.
func AttachedLinks(pinDir string) ([]string, error) {
	reports, err := Inspect(pinDir)
	var names []string
	for _, report := range reports {
		if report.Attached && report.Name != "lo" {
			names = append(names, report.Name)
		}
	}
	return names, err
}

// RelayLinkPresent reports whether RelayLink exists and is up.
func RelayLinkPresent() (bool, error) {
	link, err := netlink.LinkByName(RelayLink)
	if nlquery.IsGone(err) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("read link %s: %w", RelayLink, err)
	}
	return link.Attrs().Flags&net.FlagUp != 0, nil
}

func inspectLink(k *kernel, p pins, seen *inventory, d *device) (LinkReport, error) {
	q := seen.qdiscs[d.Index]
	report := LinkReport{
		Name: d.Name, Served: seen.serves(d), Attached: true, IngressQdisc: q.classifier == "ingress",
		Unsupported: !d.isEthernet() && !d.isBare() && !d.isLoopback(),
	}
	for _, dir := range attachOrder {
		names, ours, err := runOrder(k, p, hook{d.Index, dir}, q)
		if err != nil {
			return report, err
		}
		report.Attached = report.Attached && ours >= 0
		for i, name := range names {
			if i != ours {
				report.Others = append(report.Others, Neighbour{Name: name, Ahead: i < ours})
			}
		}
	}
	return report, nil
}

// runOrder names all that runs on h, in order, and says which is sluice's, or -1.
func runOrder(k *kernel, p pins, h hook, q queueing) (names []string, ours int, err error) {
	ours = -1
	if HasTCX() {
		programs, err := queryTCX(h)
		if err != nil {
			return nil, 0, err
		}
		id, err := newTCX(k, p).pinnedID(h)
		if err != nil {
			return nil, 0, err
		}
		ours = position(programs, id)
		for _, program := range programs {
			names = append(names, programName(program.ID))
		}
	}
	filters, err := k.filters(h, q)
	for _, filter := range filters {
		if isOurFilter(filter) {
			ours = len(names)
		}
		if bpf, ok := filter.(*netlink.BpfFilter); ok && bpf.Id != 0 {
			names = append(names, programName(ebpf.ProgramID(bpf.Id)))
		} else {
			names = append(names, filter.Type())
		}
	}
	return names, ours, err
}

func programName(id ebpf.ProgramID) string {
	if program, err := ebpf.NewProgramFromID(id); err == nil {
		defer program.Close()
		if info, err := program.Info(); err == nil && info.Name != "" {
			return info.Name
		}
	}
	return fmt.Sprintf("program %d", id)
}
