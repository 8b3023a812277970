package hostnet

import (
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// keepLookups looks after the programs on the socket lookups of both namespaces.
func (k *keeper) keepLookups() error {
	if err := k.keepLookup(nodeLookupPin, k.node, k.programs.Lookup); err != nil {
		return fmt.Errorf("attach to the node's socket lookups: %w", err)
	}
	if err := k.keepLookup(relayLookupPin, k.relay.namespace, k.programs.RelayLookup); err != nil {
		return fmt.Errorf("attach to the relay's socket lookups: %w", err)
	}
	return nil
}

// keepLookup keeps an sk_lookup link attached to ns. It updates an existing link's program only in the first pass: a
// different program found later is a successor's, and must stay.
func (k *keeper) keepLookup(name string, ns *namespace, program *ebpf.Program) error {
	path := k.pins.path(name)
	pinned, info, err := loadPin(path)
	if err != nil {
		return err
	}
	if pinned != nil {
		defer pinned.Close()
	}
	attached := pinned != nil && info.NetNs() != nil && uint64(info.NetNs().NetnsInode) == ns.inode
	if attached && k.settled {
		return nil
	}
	if attached {
		return pinned.Update(program)
	}
	l, err := link.AttachNetNs(ns.fd(), program)
	if err != nil {
		return err
	}
	defer l.Close()
	if err := pin(l, path); err != nil {
		return err
	}
	k.corrected(PartAttachment, name)
	return nil
}
