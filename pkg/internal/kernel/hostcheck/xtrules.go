package hostcheck

import (
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/xtables"
)

func legacyTraits(e *xtables.Entry) traits {
	name, options, _ := e.Target.First()
	found := targetTraits(name, options)
	for rest := e.Matches; len(rest) > 0; {
		name, _, rest = rest.First()
		found |= matchTraits(name)
	}
	return found.ofWholeRule()
}

// dropsForwarded reports whether the entry is the policy of FORWARD, and is DROP.
func dropsForwarded(e *xtables.Entry) bool {
	const drop = -1 // -NF_DROP - 1
	verdict, _ := e.Verdict()
	return e.IsPolicy && e.Chain == "FORWARD" && verdict == drop
}

func legacyChain(t xtables.Table, name string) Chain {
	return Chain{Family: t.FamilyName(), Table: t.Name, Name: name, Legacy: true}
}

// seesTag reports whether the entry runs before sluice's table reads the tag.
func seesTag(t xtables.Table, e *xtables.Entry) bool {
	const hooks = 1<<unix.NF_INET_PRE_ROUTING | 1<<unix.NF_INET_LOCAL_OUT
	return (t.Name == "raw" || t.Name == "mangle") && e.Hooks&hooks != 0
}

// seesForwarded reports whether the entry runs for every forwarded packet. The table nat sees only a flow's first.
func seesForwarded(t xtables.Table, e *xtables.Entry) bool {
	const hooks = 1<<unix.NF_INET_PRE_ROUTING | 1<<unix.NF_INET_FORWARD | 1<<unix.NF_INET_POST_ROUTING
	return t.Name != "nat" && e.Hooks&hooks != 0
}
