package hostnet

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

type direction int

const (
	ingress direction = iota
	egress
)

func (d direction) String() string { return [...]string{"ingress", "egress"}[d] }

// attachOrder has egress first, so that no flow starts on a link that cannot yet see its replies.
var attachOrder = [...]direction{egress, ingress}

// hook is one direction of one link.
type hook struct {
	link      int
	direction direction
}

// occupancy says who runs on a hook.
type occupancy struct {
	// leads is true when sluice's program is there, as early as it can be.
	leads bool
	// programs and filters count those of others, on tcx and on the link's qdisc.
	programs, filters int
}

func (o occupancy) shared() bool { return o.programs+o.filters > 0 }

// attacher puts programs on tc hooks in one of the kernel's two ways.
type attacher interface {
	kind() string
	// inspect updates o with who runs on h. It always reads tcx programs, which netlink does not report, but lists the
	// qdisc's filters only if changed is set.
	inspect(h hook, q queueing, changed bool, o *occupancy) error
	// attach makes program the first on h, in place of any other of sluice's.
	attach(h hook, q queueing, program *ebpf.Program) error
	detach(h hook) error
	// attached lists the hooks that any daemon has attached to.
	attached() ([]hook, error)
}

func bestAttacher(k *kernel, p pins) attacher {
	if HasTCX() {
		return newTCX(k, p)
	}
	return &clsact{kernel: k, pins: p}
}

// program returns what should run on one of d's hooks, or nil.
func (k *keeper) program(d *device, dir direction) *ebpf.Program {
	switch {
	case d == nil:
		return nil
	case d.isRelay() && dir == ingress:
		return k.programs.Return
	case !k.seen.serves(d):
		return nil
	case dir == egress:
		return k.programs.Egress
	}
	return k.programs.Ingress
}

// survey reads the hooks that c may have disturbed, and returns their links.
// RelayLink comes first, because the packets that the others capture return by it.
func (k *keeper) survey(c changes) []*device {
	var own, others []*device
	for _, index := range slices.Sorted(maps.Keys(k.seen.devices)) {
		_, faulty := k.faults[index]
		changed := c.all || c.links[index] || c.silent && faulty
		if !changed && !c.silent {
			continue
		}
		d := k.seen.devices[index]
		delete(k.faults, index)
		for _, dir := range attachOrder {
			if err := k.attacher.inspect(hook{index, dir}, k.seen.qdiscs[index], changed, &d.hooks[dir]); err != nil {
				k.fault(d, fmt.Errorf("inspect %s of link %q: %w", dir, d.Name, err))
			}
		}
		if d.isRelay() {
			own = append(own, d)
		} else {
			others = append(others, d)
		}
	}
	return append(own, others...)
}

// keepHooks attaches to the surveyed links, and lets go of those that are gone.
func (k *keeper) keepHooks(surveyed []*device, c changes) error {
	// Detach first. A link that has been moved into a pod's namespace keeps running sluice's programs there until then.
	if err := k.releaseHooks(c.all); err != nil {
		return err
	}
	for _, d := range surveyed {
		if _, faulty := k.faults[d.Index]; !faulty {
			k.fault(d, k.keepHooksOf(d))
		}
		if err := k.faults[d.Index]; err != nil && !k.settled && (d.isRelay() || d.isLoopback()) {
			return err
		}
	}
	return nil
}

func (k *keeper) keepHooksOf(d *device) error {
	for _, dir := range attachOrder {
		h, program := hook{d.Index, dir}, k.program(d, dir)
		if program == nil || k.held[h] && d.hooks[dir].leads {
			continue
		}
		if err := k.attacher.attach(h, k.seen.qdiscs[d.Index], program); err != nil {
			return fmt.Errorf("attach to %s of link %q: %w", dir, d.Name, err)
		}
		if k.held[h] {
			k.corrected(PartAttachment, fmt.Sprintf("%s of %s", dir, d.Name))
		}
		k.held[h], d.hooks[dir].leads = true, true
	}
	return nil
}

// releaseHooks detaches from the hooks that should run nothing. With inherited
// it also looks for those of an earlier daemon.
func (k *keeper) releaseHooks(inherited bool) error {
	hooks := slices.Collect(maps.Keys(k.held))
	if inherited {
		found, err := k.attacher.attached()
		if err != nil {
			return err
		}
		hooks = append(hooks, found...)
	}
	for _, h := range hooks {
		d := k.seen.devices[h.link]
		if k.program(d, h.direction) != nil || d.isFormat1() {
			continue
		}
		if err := k.attacher.detach(h); err != nil {
			return fmt.Errorf("detach from %s of link %d: %w", h.direction, h.link, err)
		}
		delete(k.held, h)
	}
	maps.DeleteFunc(k.faults, func(index int, _ error) bool { return k.seen.devices[index] == nil })
	return nil
}

// fault notes what went wrong with d, unless it is only that d has gone.
func (k *keeper) fault(d *device, err error) {
	if err != nil && !nlquery.IsGone(err) {
		k.faults[d.Index] = err
	}
}

// linkFaults returns the faults of the first few links that have one.
func (k *keeper) linkFaults() error {
	const shown = 3
	var errs []error
	for _, index := range slices.Sorted(maps.Keys(k.faults)) {
		if len(errs) == shown {
			errs = append(errs, fmt.Errorf("and %d more links", len(k.faults)-shown))
			break
		}
		errs = append(errs, k.faults[index])
	}
	return errors.Join(errs...)
}
