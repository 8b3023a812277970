package hostnet

import (
	"fmt"
	"log/slog"
	"math"
	"math/bits"

	"golang.org/x/sys/unix"
)

const (
	// DefaultMark is clear of the bits of the AWS CNI (0x80), Istio (0xfff),
	// Cilium's packet types (0xf00), portmap (0x2000), kube-proxy and flannel
	// (0xc000), and Calico and Tailscale (0xffff0000).
	DefaultMark uint32 = 0x1000
	// DefaultTable is clear of Calico (1 to 250), Cilium (200 to 202, 2004, 2005)
	// and the AWS CNI (one small number for each interface).
	DefaultTable = 10260
)

// Options say where a Host keeps its state.
type Options struct {
	// PinDir is this network namespace's directory on a bpffs.
	PinDir string
	// Mark is the one bit of the packet mark that belongs to sluice.
	Mark uint32
	// Table is the routing table that delivers marked packets. The one after it
	// holds routes for the node's own clients.
	Table int
	// RulesOnDemand leaves out the IPv4 rules until a Service is to be relayed.
	RulesOnDemand bool
	Log           *slog.Logger
}

// CheckMark returns an error unless mark can be Options.Mark.
func CheckMark(mark uint32) error {
	if bits.OnesCount32(mark) != 1 {
		return fmt.Errorf("mark %#x must have exactly one bit set, such as %#x", mark, DefaultMark)
	}
	return nil
}

// CheckTable returns an error unless table can be Options.Table.
func CheckTable(table int) error {
	reserved := table+1 >= unix.RT_TABLE_COMPAT && table <= unix.RT_TABLE_LOCAL
	if table < 1 || table >= math.MaxInt32 || reserved {
		return fmt.Errorf("table %d must be from 1 to 250 or from 256 to %d: sluice also uses the next one, and 252 to 255 are the kernel's",
			table, math.MaxInt32-1)
	}
	return nil
}
