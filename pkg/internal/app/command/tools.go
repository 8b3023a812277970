package command

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// The tools have the same arguments and flags on a node and in the plugin.

// Services holds the flags of `services`.
type Services struct{ Pod string }

// Define returns the command, without its action.
func (s *Services) Define() *cobra.Command {
	command := define("services [NAMESPACE/NAME | NAMESPACE/ | IP]", "Show frontends, endpoints and lanes",
		cobra.MaximumNArgs(1))
	command.Flags().StringVar(&s.Pod, "pod", "", "only the Services that have this pod as an endpoint, as `NAMESPACE/NAME`")
	return command
}

// Query returns what the command line selects.
func (s *Services) Query(args []string) report.ServiceQuery {
	return report.ParseServiceQuery(strings.Join(args, ""), s.Pod)
}

// Flows holds the flags of `flows`.
type Flows struct {
	Filter              report.Filter
	Lost, Follow, Watch bool
}

// Define returns the command, without its action.
func (f *Flows) Define() *cobra.Command {
	command := define("flows", "Show who talks to what, in Go or in the kernel", cobra.NoArgs)
	f.Filter.AddFlags(command.Flags())
	command.Flags().BoolVar(&f.Lost, "lost", false,
		"show the flows that the daemon could not carry over when it started instead")
	command.Flags().BoolVarP(&f.Follow, "follow", "f", false,
		"print a line of JSON for each flow that ends or fails from now on")
	command.Flags().BoolVarP(&f.Watch, "watch", "w", false, "show them again every 2 s")
	for _, pair := range [][]string{{"lost", "failed"}, {"lost", "carrier"}, {"lost", "follow"}, {"watch", "follow"}} {
		command.MarkFlagsMutuallyExclusive(pair...)
	}
	Complete(command, "protocol", report.Protocols...)
	Complete(command, "carrier", report.Carriers...)
	command.PreRunE = func(*cobra.Command, []string) error {
		if f.Filter.Sample != 1 && !f.Follow {
			return errors.New("--sample needs --follow")
		}
		return nil
	}
	return command
}

// Repeat calls show once, or with --watch until ctx ends.
func (f *Flows) Repeat(ctx context.Context, show func() error) error {
	const watchInterval = 2 * time.Second
	for {
		if err := show(); !f.Watch || err != nil && !errors.Is(err, BadNews{}) {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(watchInterval):
		}
	}
}

// Explain holds the flags of `explain`.
type Explain struct {
	From           string
	Protocol, Type report.Word
}

// Define returns the command, without its action.
func (e *Explain) Define() *cobra.Command {
	command := define("explain ADDRESS:PORT | NAMESPACE/SERVICE[:PORT] | DNS-NAME",
		"Say what would happen to a connection, or what a DNS name resolves to", cobra.ExactArgs(1))
	e.Protocol = AddWord(command, "protocol", "", "tcp", "the connection's protocol", report.Protocols...)
	e.Type = AddWord(command, "type", "", "a", "the type of record to ask for", "a", "aaaa", "srv", "txt", "cname", "ptr")
	command.Flags().StringVar(&e.From, "from", "",
		"the client's `IP`, or its pod as NAMESPACE/POD, if it is not the node")
	return command
}

// IsDNSName reports whether the argument of `explain` is a DNS name, and not an address or a Service.
func IsDNSName(argument string) bool {
	_, err := netip.ParseAddr(argument)
	return err != nil && !strings.ContainsAny(argument, ":/")
}

// Top holds the flags of `top`.
type Top struct {
	Interval    time.Duration
	Count, Rows uint
}

// Define returns the command, without its action.
func (t *Top) Define() *cobra.Command {
	const shortest, longest = 100 * time.Millisecond, time.Minute
	command := define("top [NAMESPACE/NAME | NAMESPACE/]",
		"Show each Service's new flows, failures, handshake time and worst endpoint, live",
		cobra.MaximumNArgs(1))
	command.Flags().DurationVar(&t.Interval, "interval", 2*time.Second, "the time that each table covers")
	command.Flags().UintVar(&t.Count, "count", 0, "stop after this many tables; 0 means never")
	command.Flags().UintVar(&t.Rows, "rows", 20, "the most Services that the text shows")
	command.PreRunE = func(*cobra.Command, []string) error {
		if t.Interval < shortest || t.Interval > longest {
			return fmt.Errorf("--interval must be from %s to %s", shortest, longest)
		}
		return nil
	}
	return command
}

// Status returns the command `status`, without its action.
func Status() *cobra.Command {
	return define("status", "Show health, lanes, links and tables", cobra.NoArgs)
}

// Doctor returns the command `doctor`, without its action.
func Doctor() *cobra.Command {
	return define("doctor", "Check that a node suits sluice, and say how to fix it", cobra.NoArgs)
}

func define(use, short string, args cobra.PositionalArgs) *cobra.Command {
	return &cobra.Command{Use: use, Short: short, Args: args, ValidArgsFunction: cobra.NoFileCompletions}
}
