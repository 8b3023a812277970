package plugin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

func (o *options) flowsCommand() *cobra.Command {
	var flags command.Flows
	tool := flags.Define()
	remote, output := forward(tool, "watch"), command.AddOutput(tool)
	tool.RunE = func(*cobra.Command, []string) error {
		ctx := tool.Context()
		f, err := o.gather(ctx)
		if err != nil {
			return err
		}
		if flags.Follow {
			return follow(ctx, f, remote.commandLine(nil, untilInputEnds), tool.OutOrStdout(), tool.ErrOrStderr())
		}
		commandLine := remote.commandLine(nil)
		return flags.Repeat(ctx, func() error {
			switch {
			case flags.Filter.Failed:
				return output.Show(mergeFailures(ask[report.Failures](ctx, f, commandLine)))
			case flags.Lost:
				return output.Show(mergeLost(ask[report.LostFlows](ctx, f, commandLine)))
			}
			return output.Show(mergeFlows(ask[report.Flows](ctx, f, commandLine)))
		})
	}
	return tool
}

func mergeFlows(answers []answer[report.Flows], silences []Silence) report.Report {
	all := &report.Flows{Flows: []report.Flow{}}
	for _, a := range answers {
		for _, flow := range a.report.Flows {
			flow.Node = a.node
			all.Flows = append(all.Flows, flow)
		}
	}
	slices.SortStableFunc(all.Flows, func(a, b report.Flow) int { return cmp.Compare(b.AgeSeconds, a.AgeSeconds) })
	return &Merged[*report.Flows]{all, silences}
}

func mergeFailures(answers []answer[report.Failures], silences []Silence) report.Report {
	all := &report.Failures{Failures: []report.Failure{}}
	for _, a := range answers {
		for _, failure := range a.report.Failures {
			failure.Node = a.node
			all.Failures = append(all.Failures, failure)
		}
	}
	slices.SortStableFunc(all.Failures, func(a, b report.Failure) int { return cmp.Compare(b.AgeSeconds, a.AgeSeconds) })
	return &Merged[*report.Failures]{all, silences}
}

func mergeLost(answers []answer[report.LostFlows], silences []Silence) report.Report {
	all := &report.LostFlows{Flows: []report.Parties{}}
	for _, a := range answers {
		all.Total += a.report.Total
		for _, flow := range a.report.Flows {
			flow.Node = a.node
			all.Flows = append(all.Flows, flow)
		}
	}
	return &Merged[*report.LostFlows]{all, silences}
}

func follow(ctx context.Context, f *fleet, commandLine []string, out, errOut io.Writer) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	encoder := json.NewEncoder(out)
	for line := range stream[report.Event](ctx, f, commandLine) {
		if line.err != nil {
			fmt.Fprintf(errOut, "No answer from %s: %s\n", line.node, command.EscapeControls(line.err.Error()))
			continue
		}
		line.report.Node = line.node
		if err := encoder.Encode(&line.report); err != nil {
			return err
		}
	}
	return streamsEnded(ctx)
}
