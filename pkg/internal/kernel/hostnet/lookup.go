package hostnet

import (
	"fmt"
	"os"

	"github.com/cilium/ebpf/link"
)

// keepLookup looks after the program on the namespace's socket lookups. Only the
// first pass swaps it: a different program found later is a successor's.
func (k *keeper) keepLookup() error {
	pinned, info, err := loadPin(k.pins.lookup())
	if err != nil {
		return err
	}
	if pinned != nil {
		defer pinned.Close()
	}
	switch attached := pinned != nil && info.NetNs() != nil && info.NetNs().NetnsInode != 0; {
	case !attached:
		if err = k.attachLookup(); err == nil {
			k.corrected(PartAttachment, "socket lookup")
		}
	case !k.settled:
		err = pinned.Update(k.programs.Lookup)
	}
	if err != nil {
		return fmt.Errorf("attach to socket lookups: %w", err)
	}
	return nil
}

func (k *keeper) attachLookup() error {
	namespace, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	defer namespace.Close()
	l, err := link.AttachNetNs(int(namespace.Fd()), k.programs.Lookup)
	if err != nil {
		return err
	}
	defer l.Close()
	return pin(l, k.pins.lookup())
}
