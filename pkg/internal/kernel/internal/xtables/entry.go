package xtables

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"
)

// Entry is a rule, or the entry that ends a chain and holds its policy.
type Entry struct {
	Chain string
	// Hooks has a bit for each hook that leads to the entry. The kernel works that out.
	Hooks uint32
	// IsPolicy is true for the last entry of a built-in chain.
	IsPolicy        bool
	Matches, Target Extensions
	// isHead is true for the entry that only names a user-defined chain, and for the one that ends the table.
	isHead bool
	// at is where the entry begins in the table, and bytes is all of it.
	at    int
	bytes []byte
}

// Extensions is a sequence of struct xt_entry_match or xt_entry_target: each a size, a name and options.
type Extensions []byte

// First splits off the first extension. The name is nil if there is none.
func (e Extensions) First() (name, options []byte, rest Extensions) {
	const nameAt, revisionAt, optionsAt = 2, 31, 32
	if len(e) < optionsAt {
		return nil, nil, nil
	}
	size := min(max(int(binary.NativeEndian.Uint16(e)), optionsAt), len(e))
	name, _, _ = bytes.Cut(e[nameAt:revisionAt], []byte{0})
	return name, e[optionsAt:size], e[size:]
}

// Verdict returns that of a standard target: the offset of the entry to go on at, or a negative code.
func (e *Entry) Verdict() (verdict int, isStandard bool) {
	name, options, _ := e.Target.First()
	if len(name) > 0 || len(options) < 4 {
		return 0, false
	}
	return int(int32(binary.NativeEndian.Uint32(options))), true
}

var builtInChains = [...]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"} // by hook

// EachEntry reads the table, and returns the summary of what it has read.
func (t Table) EachEntry(visit func(Entry)) (Summary, error) {
	s, contents, err := t.read()
	if err != nil {
		return s, err
	}
	return s, t.parse(&s, contents, func(entry Entry) {
		if !entry.isHead {
			visit(entry)
		}
	})
}

func (t Table) parse(s *Summary, contents []byte, visit func(Entry)) error {
	starts, policies := map[int]string{}, map[int]bool{}
	for hook, name := range builtInChains {
		if s.field(validHooksAt)&(1<<hook) != 0 {
			starts[s.field(chainsAt+4*hook)] = name
			policies[s.field(policiesAt+4*hook)] = true
		}
	}
	layout, chain := layouts[t.Family], ""
	for at := 0; at+layout.entrySize <= len(contents); {
		fields := contents[at+layout.offsetsAt:] // target_offset, next_offset and comefrom
		targetAt, size := int(binary.NativeEndian.Uint16(fields)), int(binary.NativeEndian.Uint16(fields[2:]))
		if targetAt < layout.entrySize || size < targetAt || at+size > len(contents) {
			return fmt.Errorf("read %s table %s: the entry at byte %d is malformed", t.Family, t.Name, at)
		}
		whole := contents[at : at+size]
		entry := Entry{
			Hooks: binary.NativeEndian.Uint32(fields[4:]), IsPolicy: policies[at],
			Matches: whole[layout.entrySize:targetAt], Target: whole[targetAt:], at: at, bytes: whole,
		}
		chain = cmp.Or(starts[at], chain)
		// A user-defined chain begins with an entry whose target is ERROR and has the chain's name as its options.
		if name, options, _ := entry.Target.First(); string(name) == "ERROR" {
			chain, entry.isHead = unix.ByteSliceToString(options), true
		}
		entry.Chain = chain
		visit(entry)
		at += size
	}
	return nil
}
