package xtables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// lockFile is where every iptables-legacy program waits its turn, since a table can only be replaced whole.
const lockFile = "/run/xtables.lock"

// A Jump is a rule of one chain that jumps or goes to another.
type Jump struct{ From, To string }

// RemoveChains removes the user-defined chains that choose picks, and every rule that leads into them. The other rules
// keep their counters.
func (t Table) RemoveChains(choose func(chains []string, jumps []Jump) map[string]bool) error {
	lock, err := takeLock()
	if err != nil {
		return err
	}
	defer lock.Close()
	s, contents, err := t.read()
	if err != nil {
		return err
	}
	var entries []Entry
	if err := t.parse(&s, contents, func(entry Entry) { entries = append(entries, entry) }); err != nil {
		return err
	}
	chains, jumps, leadsTo := survey(entries)
	doomed := choose(chains, jumps)
	var kept []int
	for i := range entries {
		if !doomed[entries[i].Chain] && !doomed[leadsTo[i]] {
			kept = append(kept, i)
		}
	}
	if len(kept) == len(entries) {
		return nil
	}
	return t.replace(&s, entries, kept)
}

func takeLock() (*os.File, error) {
	const timeout, poll = 10 * time.Second, 20 * time.Millisecond
	lock, err := os.OpenFile(lockFile, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); time.Sleep(poll) {
		if err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
			return lock, nil
		}
	}
	return nil, errors.Join(fmt.Errorf("lock %s: %w", lockFile, err), lock.Close())
}

// survey lists the user-defined chains and the jumps, and says which chain each entry leads to.
func survey(entries []Entry) (chains []string, jumps []Jump, leadsTo map[int]string) {
	beginsAt, leadsTo := map[int]string{}, map[int]string{}
	for _, entry := range entries {
		if entry.isHead {
			chains, beginsAt[entry.at+len(entry.bytes)] = append(chains, entry.Chain), entry.Chain
		}
	}
	for i, entry := range entries {
		if verdict, isStandard := entry.Verdict(); isStandard && beginsAt[verdict] != "" {
			jumps, leadsTo[i] = append(jumps, Jump{entry.Chain, beginsAt[verdict]}), beginsAt[verdict]
		}
	}
	return chains, jumps, leadsTo
}

// counters is a struct xt_counters.
type counters struct{ Packets, Bytes uint64 }

// replacement is the head of a struct ipt_replace.
type replacement struct {
	Name                    [32]byte
	ValidHooks, Count, Size uint32
	Chains, Policies        [len(builtInChains)]uint32
	// The kernel refuses unless OldCount is still right, and writes the old table's counters to OldCounters.
	OldCount    uint32
	OldCounters uint64
}

func (t Table) replace(s *Summary, entries []Entry, kept []int) error {
	const setReplace, setAddCounters = 64, 65 // IPT_SO_SET_REPLACE and IPT_SO_SET_ADD_COUNTERS
	contents, moved := compact(entries, kept)
	old := make([]counters, s.field(countAt))
	var pin runtime.Pinner
	pin.Pin(&old[0])
	defer pin.Unpin()
	head := replacement{
		Name: [32]byte(s[:]), ValidHooks: uint32(s.field(validHooksAt)), Count: uint32(len(kept)),
		Size:     uint32(len(contents)),
		OldCount: uint32(len(old)), OldCounters: uint64(uintptr(unsafe.Pointer(&old[0]))),
	}
	for hook := range builtInChains {
		head.Chains[hook], head.Policies[hook] = moved[s.field(chainsAt+4*hook)], moved[s.field(policiesAt+4*hook)]
	}
	request, _ := binary.Append(nil, binary.NativeEndian, &head) // the type has a fixed size
	return t.withSocket("replace", func(fd, level int) error {
		if err := unix.SetsockoptString(fd, level, setReplace, string(append(request, contents...))); err != nil {
			return err
		}
		// This is a struct xt_counters_info: the name, the count and its padding, and the counters.
		request = append(binary.NativeEndian.AppendUint32(head.Name[:], head.Count), 0, 0, 0, 0)
		for _, i := range kept {
			request, _ = binary.Append(request, binary.NativeEndian, &old[i])
		}
		return unix.SetsockoptString(fd, level, setAddCounters, string(request))
	})
}

// compact joins the kept entries and corrects their jump offsets. moved maps each old offset to the new one, and a
// removed entry's offset to that of the next entry that is kept.
func compact(entries []Entry, kept []int) (contents []byte, moved map[int]uint32) {
	moved = make(map[int]uint32, len(entries))
	size, next := 0, kept
	for i := range entries {
		moved[entries[i].at] = uint32(size)
		if len(next) > 0 && next[0] == i {
			size, next = size+len(entries[i].bytes), next[1:]
		}
	}
	for _, i := range kept {
		if verdict, isStandard := entries[i].Verdict(); isStandard && verdict >= 0 {
			_, options, _ := entries[i].Target.First()
			binary.NativeEndian.PutUint32(options, moved[verdict])
		}
		contents = append(contents, entries[i].bytes...)
	}
	return contents, moved
}
