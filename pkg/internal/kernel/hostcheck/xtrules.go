package hostcheck

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"
)

// legacyEntry is a rule of iptables-legacy, or the entry that ends a chain and holds its policy.
type legacyEntry struct {
	chain string
	// hooks has a bit for each hook that leads to the entry. The kernel works that out.
	hooks uint32
	// isPolicy is true for the last entry of a built-in chain.
	isPolicy        bool
	matches, target extensions
}

// extensions is a sequence of struct xt_entry_match or xt_entry_target: each a size, a name and options.
type extensions []byte

// first splits off the first extension. The name is nil if there is none.
func (e extensions) first() (name, options []byte, rest extensions) {
	const nameAt, revisionAt, optionsAt = 2, 31, 32
	if len(e) < optionsAt {
		return nil, nil, nil
	}
	size := min(max(int(binary.NativeEndian.Uint16(e)), optionsAt), len(e))
	return cString(e[nameAt:revisionAt]), e[optionsAt:size], e[size:]
}

var builtInChains = [...]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"} // by hook

// eachEntry reads the table, and returns the summary of what it has read.
func (t legacyTable) eachEntry(visit func(legacyEntry)) (summary, error) {
	s, entries, err := t.read()
	if err != nil {
		return s, err
	}
	starts, policies := map[int]string{}, map[int]bool{}
	for hook, name := range builtInChains {
		if s.field(validHooksAt)&(1<<hook) != 0 {
			starts[s.field(chainsAt+4*hook)] = name
			policies[s.field(policiesAt+4*hook)] = true
		}
	}
	layout, chain := legacyFamilies[t.family], ""
	for at := 0; at+layout.entrySize <= len(entries); {
		fields := entries[at+layout.offsetsAt:] // target_offset, next_offset and comefrom
		targetAt, size := int(binary.NativeEndian.Uint16(fields)), int(binary.NativeEndian.Uint16(fields[2:]))
		if targetAt < layout.entrySize || size < targetAt || at+size > len(entries) {
			return s, fmt.Errorf("read %s table %s: the entry at byte %d is malformed", t.family, t.name, at)
		}
		if name, ok := starts[at]; ok {
			chain = name
		}
		entry := legacyEntry{
			chain: chain, hooks: binary.NativeEndian.Uint32(fields[4:]), isPolicy: policies[at],
			matches: entries[at+layout.entrySize : at+targetAt], target: entries[at+targetAt : at+size],
		}
		// A user's chain begins with an entry whose target is ERROR and names it.
		if name, options, _ := entry.target.first(); string(name) == "ERROR" {
			chain = string(cString(options))
		} else {
			visit(entry)
		}
		at += size
	}
	return s, nil
}

func (e legacyEntry) traits() traits {
	name, options, _ := e.target.first()
	found := targetTraits(name, options)
	for rest := e.matches; len(rest) > 0; {
		name, _, rest = rest.first()
		found |= matchTraits(name)
	}
	return found
}

// dropsForwarded reports whether the entry is the policy of FORWARD, and is DROP.
func (e legacyEntry) dropsForwarded() bool {
	const drop = -1 // -NF_DROP - 1
	_, verdict, _ := e.target.first()
	return e.isPolicy && e.chain == builtInChains[unix.NF_INET_FORWARD] &&
		len(verdict) >= 4 && int32(binary.NativeEndian.Uint32(verdict)) == drop
}

func (t legacyTable) chain(name string) Chain {
	return Chain{Family: legacyFamilies[t.family].name, Table: t.name, Name: name, Legacy: true}
}

// seesTag reports whether the entry runs before sluice's table reads the tag.
func (t legacyTable) seesTag(e legacyEntry) bool {
	const hooks = 1<<unix.NF_INET_PRE_ROUTING | 1<<unix.NF_INET_LOCAL_OUT
	return (t.name == "raw" || t.name == "mangle") && e.hooks&hooks != 0
}
