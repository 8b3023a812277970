package plugin

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

func (o *options) topCommand() *cobra.Command {
	var flags command.Top
	tool := flags.Define()
	remote, output := forward(tool, "count", "rows"), command.AddOutput(tool)
	tool.RunE = func(_ *cobra.Command, args []string) error {
		ctx, cancel := context.WithCancel(tool.Context())
		defer cancel()
		f, err := o.gather(ctx)
		if err != nil {
			return err
		}
		board := &board{
			fleet: f, lines: stream[report.Top](ctx, f, remote.commandLine(args, untilInputEnds)),
			ended: map[string]error{},
		}
		// The first table waits for the nodes to be reached.
		timeout := flags.Interval + o.timeout
		for shown := uint(1); ; shown++ {
			table, open := board.next(timeout)
			if ctx.Err() != nil {
				return nil
			}
			table.Report.Rows, timeout = int(flags.Rows), 2*flags.Interval
			if err := output.Refresh(table); shown == flags.Count || err != nil && !errors.Is(err, command.BadNews{}) {
				return err
			}
			if !open {
				return streamsEnded(ctx)
			}
		}
	}
	return tool
}

// board puts the nodes' tables together.
type board struct {
	*fleet
	lines <-chan streamed[report.Top]
	ended map[string]error
}

// next waits for a table from each node that is left, but for no longer than timeout.
func (b *board) next(timeout time.Duration) (table *Merged[*report.Top], open bool) {
	latest, deadline := map[string]*report.Top{}, time.After(timeout)
	for waiting := true; waiting && len(latest)+len(b.ended) < len(b.members); {
		select {
		case line, more := <-b.lines:
			switch {
			case !more:
				waiting = false
			case line.err != nil:
				b.ended[line.node] = line.err
				delete(latest, line.node)
			default:
				latest[line.node] = &line.report
			}
		case <-deadline:
			waiting = false
		}
	}
	return b.merge(latest), len(b.ended) < len(b.members)
}

func (b *board) merge(latest map[string]*report.Top) *Merged[*report.Top] {
	sum, silences := &report.Top{Services: []report.Load{}}, []Silence{}
	for _, m := range b.members {
		top := latest[m.node]
		if top == nil {
			silences = addSilence(silences, m.node, cmp.Or(b.ended[m.node], errors.New("its table is late")))
			continue
		}
		if sum.HandshakeBounds == nil {
			sum.HandshakeBounds = top.HandshakeBounds
		}
		for _, load := range top.Services {
			sum.Add(load)
		}
	}
	sum.Rank()
	return &Merged[*report.Top]{sum, silences}
}
