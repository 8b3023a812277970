package hostcheck

import (
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/xtables"
)

// The parsers of the kernel's replies take any bytes, and never give out more than they were given.
func FuzzNetlinkReply(f *testing.F) {
	rule := nl.NewRtAttr(unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, nil)
	rule.AddChild(textAttribute(unix.NFTA_EXPR_NAME, "meta"))
	rule.AddRtAttr(unix.NLA_F_NESTED|unix.NFTA_EXPR_DATA, nil).AddRtAttr(unix.NFTA_META_KEY,
		nl.BEUint32Attr(unix.NFT_META_SKUID))
	f.Add(rule.Serialize())
	f.Add(append(append([]byte{unix.AF_INET6}, make([]byte, 71)...), 5, 0, 11, 0, 0))
	f.Fuzz(func(t *testing.T, reply []byte) {
		size := 0
		for _, expression := range attributes(reply).all() {
			size += unix.SizeofNlAttr + len(expression)
			expressionTraits(expression.text(unix.NFTA_EXPR_NAME), expression.find(unix.NFTA_EXPR_DATA))
		}
		if listeners := listenersOf(model.TCP, reply); size > len(reply) || len(listeners) > 2 {
			t.Errorf("%d bytes gave %d bytes of attributes, and %v", len(reply), size, listeners)
		}
		legacyTraits(&xtables.Entry{Matches: reply, Target: reply})
	})
}
