// Package dnscache defines the DNS cache's entries as both Go and eBPF use them. The relay
// decides what is kept, and either of the two may then make a reply from an entry.
package dnscache

import (
	"errors"
	"net/netip"
	"time"
)

// The limits that eBPF shares.
const (
	// LeaseTime is how long a server's reply counts as proof that the firewall lets the client's queries through.
	LeaseTime   = 4 * time.Second
	MostAnswers = 32768
	MostAskers  = 8192
)

// Asker is one pod's address, asking one frontend.
type Asker struct {
	// Link is the ifindex of the pod's link. A new pod has a new one, even on a reused address.
	Link     uint32
	Client   netip.Addr
	Frontend netip.AddrPort
}

// Token stands for an asker in the keys of its answers. It is never zero.
type Token uint64

// Lease lets an asker be answered from the cache.
type Lease struct {
	Token Token
	Until time.Time
}

// ErrTooLarge means that an answer does not fit eBPF's map, so only Go can serve it.
var ErrTooLarge = errors.New("the kernel's DNS cache has no room for so large an entry")

// Kernel is eBPF's half of the cache. What is put there outlives the daemon.
type Kernel interface {
	PutLease(asker Asker, lease Lease) error
	DeleteLease(asker Asker) error
	PutAnswer(token Token, answer *Answer) error
	DeleteAnswer(token Token, key Key) error
	// Contents returns all that has been put, also by an earlier daemon.
	Contents() (map[Asker]Lease, map[Token][]*Answer, error)
}
