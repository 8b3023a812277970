package hostnet

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

const (
	// filterName tells sluice's filters from others, in every release.
	filterName = "sluice"
	// filterHandle is clear of the small numbers that others and the kernel pick.
	filterHandle = 0x51ce
)

var errIngressQdisc = errors.New("the link has an ingress qdisc, as the CNI bandwidth plugin adds, " +
	"which leaves no egress hook before Linux 6.6: upgrade the kernel or remove the limit")

// clsact attaches through filters on a qdisc, for kernels without tcx.
type clsact struct {
	kernel *kernel
	pins   pins
}

func (*clsact) kind() string { return "clsact" }

func (d direction) parent() uint32 {
	return [...]uint32{netlink.HANDLE_MIN_INGRESS, netlink.HANDLE_MIN_EGRESS}[d]
}

// filters lists those on h, in the order in which they run.
func (k *kernel) filters(h hook, q queueing) ([]netlink.Filter, error) {
	if q.classifier == "" || q.classifier == "ingress" && h.direction == egress {
		return nil, nil
	}
	link := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: h.link}}
	return nlquery.Dump("tc filters", func() ([]netlink.Filter, error) { return k.FilterList(link, h.direction.parent()) })
}

func isOurFilter(filter netlink.Filter) bool {
	bpf, ok := filter.(*netlink.BpfFilter)
	return ok && bpf.Name == filterName
}

// firstPriority returns the earliest tc priority that sluice's filter can have. Filters can share a priority only if
// they have the same kind and protocol, and the newest then runs first.
func firstPriority(filters []netlink.Filter) uint16 {
	priority := uint16(1)
	for _, filter := range filters {
		attrs := filter.Attrs()
		if attrs.Priority == priority && (filter.Type() != "bpf" || attrs.Protocol != unix.ETH_P_ALL) {
			priority++
		}
	}
	return priority
}

// leads reports whether sluice's filter runs as early as it can.
func leads(filters []netlink.Filter) bool {
	priority := firstPriority(filters)
	at := slices.IndexFunc(filters, func(f netlink.Filter) bool { return f.Attrs().Priority == priority })
	return at >= 0 && isOurFilter(filters[at])
}

func (c *clsact) inspect(h hook, q queueing, changed bool, o *occupancy) error {
	if !changed {
		return nil
	}
	filters, err := c.kernel.filters(h, q)
	if err != nil {
		return err
	}
	o.leads = leads(filters)
	o.filters = len(slices.DeleteFunc(filters, isOurFilter))
	return nil
}

func (c *clsact) attach(h hook, q queueing, program *ebpf.Program) error {
	if q.classifier == "ingress" {
		return errIngressQdisc
	}
	if q.classifier == "" {
		if err := c.addQdisc(h.link); err != nil {
			return err
		}
	}
	filters, err := c.kernel.filters(h, queueing{classifier: "clsact"})
	if err != nil {
		return err
	}
	if !leads(filters) {
		if err := c.deleteFilters(filters); err != nil {
			return err
		}
	}
	return c.kernel.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: h.link, Parent: h.direction.parent(),
			Priority: firstPriority(filters), Handle: filterHandle, Protocol: unix.ETH_P_ALL,
		},
		Fd: program.FD(), Name: filterName, DirectAction: true,
	})
}

func clsactQdisc(link int) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: link, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0),
	}}
}

func (c *clsact) addQdisc(link int) error {
	switch err := c.kernel.QdiscAdd(clsactQdisc(link)); {
	case errors.Is(err, unix.EEXIST):
		return c.checkQdisc(link)
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("add clsact qdisc: %w (the kernel needs CONFIG_NET_SCH_INGRESS and CONFIG_NET_CLS_BPF)", err)
	case err != nil:
		return fmt.Errorf("add clsact qdisc: %w", err)
	}
	return os.MkdirAll(c.pins.qdisc(link), 0o700)
}

// checkQdisc fails if the qdisc that has appeared since the inventory was read is an ingress qdisc. That kind would
// accept the egress filter too, and run it on incoming packets.
func (c *clsact) checkQdisc(link int) error {
	var now inventory
	if err := now.readQdiscs(c.kernel); err != nil {
		return err
	}
	if now.qdiscs[link].classifier == "ingress" {
		return errIngressQdisc
	}
	return nil
}

// deleteFilters deletes those of filters that are sluice's.
func (c *clsact) deleteFilters(filters []netlink.Filter) error {
	for _, filter := range filters {
		if !isOurFilter(filter) {
			continue
		}
		err := c.kernel.FilterDel(&netlink.BpfFilter{FilterAttrs: *filter.Attrs(), Fd: -1})
		if err != nil && !nlquery.IsGone(err) && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete tc filter: %w", err)
		}
	}
	return nil
}

// detach also removes the qdisc, once it is empty, if sluice made it.
func (c *clsact) detach(h hook) error {
	remaining := 0
	for _, dir := range attachOrder {
		filters, err := c.kernel.filters(hook{h.link, dir}, queueing{classifier: "clsact"})
		if err != nil {
			return err
		}
		if dir == h.direction {
			if err := c.deleteFilters(filters); err != nil {
				return err
			}
			filters = slices.DeleteFunc(filters, isOurFilter)
		}
		remaining += len(filters)
	}
	if remaining > 0 || os.Remove(c.pins.qdisc(h.link)) != nil {
		return nil
	}
	// EINVAL means that the qdisc is gone, or is now of another kind.
	err := c.kernel.QdiscDel(clsactQdisc(h.link))
	if err != nil && !nlquery.IsGone(err) && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("delete clsact qdisc: %w", err)
	}
	return nil
}

func (c *clsact) attached() ([]hook, error) {
	var now inventory
	if err := now.readQdiscs(c.kernel); err != nil {
		return nil, err
	}
	var hooks []hook
	for link, q := range now.qdiscs {
		for _, dir := range attachOrder {
			filters, err := c.kernel.filters(hook{link, dir}, q)
			if err != nil {
				return nil, err
			}
			if slices.ContainsFunc(filters, isOurFilter) {
				hooks = append(hooks, hook{link, dir})
			}
		}
	}
	return hooks, nil
}
