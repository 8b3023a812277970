// Package inspect makes the reports of the operator's tools. They come from the
// pinned maps, so they work without the daemon, which only adds detail.
//
// Each report's JSON form is a promise: fields may be added, but not changed.
package inspect

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

// Report is what a tool has found.
type Report interface {
	// WriteText writes it for people.
	WriteText(w *Table)
	// OK is false when a script should take it for bad news.
	OK() bool
}

// Node is sluice's state in this network namespace.
type Node struct {
	stateDir, pinDir string
	kernel           *datapath.Reader
	// daemon is nil when none answers, and silence then says why.
	daemon  *admin.Status
	silence error
}

// daemonPatience keeps a frozen daemon from freezing the tools.
const daemonPatience = 2 * time.Second

// Open opens the node's state.
func Open(ctx context.Context, paths config.Paths) (*Node, error) {
	if err := hostcheck.CheckPrivileges(); err != nil {
		return nil, err
	}
	n := &Node{stateDir: paths.StateDir}
	ctx, cancel := context.WithTimeout(ctx, daemonPatience)
	defer cancel()
	status, err := admin.FetchStatus(ctx, paths.StateDir)
	if n.silence = err; err == nil {
		n.daemon, paths.BPFFS = &status, status.BPFFS
	}
	if n.pinDir, err = store.Dir(paths.BPFFS); err != nil {
		return nil, err
	}
	// A daemon that awaits its first list has something to say, but no maps yet.
	if n.kernel, err = datapath.OpenReader(n.pinDir); err != nil && (n.daemon == nil || !errors.Is(err, store.ErrNoState)) {
		return nil, err
	}
	return n, nil
}

// Close releases the maps.
func (n *Node) Close() {
	if n.kernel != nil {
		_ = n.kernel.Close()
	}
}

var errNotSynced = errors.New("the daemon has not written its first state yet (see `sluice status`)")

// Table writes aligned rows.
type Table struct{ out *tabwriter.Writer }

// WriteText renders a report for people.
func WriteText(w io.Writer, report Report) error {
	table := &Table{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)}
	report.WriteText(table)
	return table.out.Flush()
}

// Row writes one line. A cell cannot drive the terminal or break the table.
func (t *Table) Row(cells ...string) {
	for i, cell := range cells {
		if strings.ContainsFunc(cell, func(r rune) bool { return !unicode.IsGraphic(r) }) {
			cells[i] = strconv.QuoteToGraphic(cell)
		}
	}
	_, _ = fmt.Fprintln(t.out, strings.Join(cells, "\t")) // Flush reports the error
}

func orDash(text string) string {
	if text == "" {
		return "-"
	}
	return text
}

func addrText(addr netip.AddrPort) string {
	if !addr.IsValid() {
		return ""
	}
	return addr.String()
}

func addrTexts(addrs []netip.AddrPort) []string {
	texts := make([]string, len(addrs))
	for i, addr := range addrs {
		texts[i] = addr.String()
	}
	return texts
}

// abridge joins the first few items, and counts the rest.
func abridge(items []string, most int) string {
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return orDash(strings.Join(items, ", "))
}

func secondsText(seconds float64) string {
	return time.Duration(seconds * float64(time.Second)).Round(100 * time.Millisecond).String()
}
