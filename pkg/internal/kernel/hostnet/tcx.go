package hostnet

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
)

// HasTCX reports whether the kernel has tcx, as it does from Linux 6.6.
func HasTCX() bool {
	_, err := queryTCX(hook{loopbackIndex, ingress})
	return err == nil
}

// tcx attaches through pinned eBPF links.
type tcx struct {
	kernel *kernel
	pins   pins
	// ids remembers which link is pinned for a hook.
	ids map[hook]link.ID
}

// movingSuffix marks the pin of a link that is about to replace another.
const movingSuffix = "-moving"

func newTCX(k *kernel, p pins) *tcx { return &tcx{kernel: k, pins: p, ids: map[hook]link.ID{}} }

func (*tcx) kind() string { return "tcx" }

func (d direction) attachType() ebpf.AttachType {
	return [...]ebpf.AttachType{ebpf.AttachTCXIngress, ebpf.AttachTCXEgress}[d]
}

func queryTCX(h hook) ([]link.AttachedProgram, error) {
	result, err := link.QueryPrograms(link.QueryOptions{Target: h.link, Attach: h.direction.attachType()})
	if err != nil {
		return nil, err
	}
	return result.Programs, nil
}

// position returns where the link id runs among programs, or -1.
func position(programs []link.AttachedProgram, id link.ID) int {
	return slices.IndexFunc(programs, func(p link.AttachedProgram) bool {
		linkID, ok := p.LinkID()
		return ok && linkID == id
	})
}

func (t *tcx) inspect(h hook, q queueing, changed bool, o *occupancy) error {
	programs, err := queryTCX(h)
	if err != nil {
		return err
	}
	at := position(programs, t.ids[h])
	if at < 0 && len(programs) > 0 { // an earlier daemon's link may be among them
		if t.ids[h], err = t.pinnedID(h); err != nil {
			return err
		}
		at = position(programs, t.ids[h])
	}
	o.leads, o.programs = at == 0, len(programs)
	if at >= 0 {
		o.programs--
	}
	if changed {
		filters, err := t.kernel.filters(h, q)
		o.filters = len(filters)
		return err
	}
	return nil
}

// pinnedID returns 0 when h has no pin.
func (t *tcx) pinnedID(h hook) (link.ID, error) {
	l, info, err := loadPin(t.pins.hook(h))
	if l == nil {
		return 0, err
	}
	return info.ID, l.Close()
}

func (t *tcx) attach(h hook, _ queueing, program *ebpf.Program) error {
	old, info, err := loadPin(t.pins.hook(h))
	if err != nil {
		return err
	}
	if old == nil {
		return t.create(h, program)
	}
	defer old.Close()
	programs, err := queryTCX(h)
	if err != nil {
		return err
	}
	switch position(programs, info.ID) {
	case -1:
		return t.create(h, program)
	case 0:
		return old.Update(program)
	}
	return t.moveToHead(h, old, program)
}

func attachAtHead(h hook, program *ebpf.Program) (link.Link, error) {
	return link.AttachTCX(link.TCXOptions{
		Interface: h.link, Attach: h.direction.attachType(), Program: program, Anchor: link.Head(),
	})
}

func (t *tcx) create(h hook, program *ebpf.Program) error {
	l, err := attachAtHead(h, program)
	if err != nil {
		return err
	}
	defer l.Close()
	return pin(l, t.pins.hook(h))
}

// moveToHead makes program run first on a hook where another program has got ahead of the link old. A hook cannot hold
// one program twice, and detaching old first would wait for an RCU grace period, in which packets would miss sluice.
// Updating a link does not wait. So attach a new link with a no-op program at the head, update old to a no-op and the
// new link to program, and only then detach old.
func (t *tcx) moveToHead(h hook, old link.Link, program *ebpf.Program) error {
	var idle [2]*ebpf.Program
	for i := range idle {
		var err error
		if idle[i], err = idleProgram(); err != nil {
			return err
		}
		defer idle[i].Close()
	}
	head, err := attachAtHead(h, idle[0])
	if err != nil {
		return err
	}
	defer head.Close()
	path := t.pins.hook(h)
	if err := pin(head, path+movingSuffix); err != nil {
		return err
	}
	if err := old.Update(idle[1]); err != nil {
		return err
	}
	if err := head.Update(program); err != nil {
		return errors.Join(err, old.Update(program))
	}
	if err := os.Rename(path+movingSuffix, path); err != nil {
		return err
	}
	return old.Detach()
}

func idleProgram() (*ebpf.Program, error) {
	const next = -1 // TCX_NEXT
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "sluice_idle", Type: ebpf.SchedCLS,
		Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, next), asm.Return()},
	})
	if err != nil {
		return nil, fmt.Errorf("load placeholder program: %w", err)
	}
	return program, nil
}

func (t *tcx) detach(h hook) error {
	delete(t.ids, h)
	return unpin(t.pins.hook(h))
}

// attached also clears away any move that a crash cut short.
func (t *tcx) attached() ([]hook, error) {
	entries, err := t.pins.list()
	if err != nil {
		return nil, err
	}
	var hooks []hook
	for _, entry := range entries {
		if h, ok := parseHook(entry.Name()); ok {
			hooks = append(hooks, h)
		} else if strings.HasSuffix(entry.Name(), movingSuffix) {
			if err := unpin(t.pins.path(entry.Name())); err != nil {
				return nil, err
			}
		}
	}
	return hooks, nil
}
