package cli

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"
	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/app/inspect"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// tool is a command that reports on the node's state.
type tool struct {
	*cobra.Command
	paths  config.Paths
	output command.Output
}

func newTool(definition *cobra.Command) *tool {
	t := &tool{Command: definition, output: command.AddOutput(definition)}
	t.paths.AddFlags(t.Flags())
	return t
}

func (t *tool) withNode(act func(*inspect.Node) error) error {
	node, err := inspect.Open(t.Context(), t.paths)
	if err != nil {
		return err
	}
	defer node.Close()
	return act(node)
}

func (t *tool) show(find func(*inspect.Node) (report.Report, error)) error {
	return t.withNode(func(node *inspect.Node) error {
		found, err := find(node)
		if err != nil {
			return err
		}
		return t.output.Show(found)
	})
}

func statusCommand() *cobra.Command {
	t := newTool(command.Status())
	t.RunE = func(*cobra.Command, []string) error {
		return t.show(func(node *inspect.Node) (report.Report, error) { return node.Status() })
	}
	return t.Command
}

func servicesCommand() *cobra.Command {
	var flags command.Services
	t := newTool(flags.Define())
	t.RunE = func(_ *cobra.Command, args []string) error {
		return t.show(func(node *inspect.Node) (report.Report, error) {
			return node.Services(t.Context(), flags.Query(args))
		})
	}
	t.ValidArgsFunction = t.completeServices
	return t.Command
}

func (t *tool) completeServices(
	completing *cobra.Command, _ []string, _ string,
) (names []string, _ cobra.ShellCompDirective) {
	node, err := inspect.Open(completing.Context(), t.paths)
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	defer node.Close()
	if services, err := node.Services(completing.Context(), report.ServiceQuery{}); err == nil {
		for i := range services.Ports {
			names = append(names, services.Ports[i].Service)
		}
	}
	return slices.Compact(names), cobra.ShellCompDirectiveNoFileComp
}

func flowsCommand() *cobra.Command {
	var flags command.Flows
	t := newTool(flags.Define())
	_ = t.RegisterFlagCompletionFunc("service", t.completeServices)
	find := func(node *inspect.Node) (report.Report, error) {
		switch {
		case flags.Filter.Failed:
			return node.Failures(t.Context(), &flags.Filter)
		case flags.Lost:
			return node.LostFlows(t.Context(), &flags.Filter)
		}
		return node.Flows(t.Context(), &flags.Filter)
	}
	t.stopWithInput()
	t.RunE = func(*cobra.Command, []string) error {
		if flags.Follow {
			return t.withNode(func(node *inspect.Node) error {
				return node.Follow(t.Context(), &flags.Filter, t.OutOrStdout())
			})
		}
		return flags.Repeat(t.Context(), func() error { return t.show(find) })
	}
	return t.Command
}

// stopWithInput defines --until-input-ends for the kubectl plugin. When an exec client disconnects, the container
// runtime leaves the command running but closes its standard input, so that is the only sign that it should stop.
func (t *tool) stopWithInput() {
	const name = "until-input-ends"
	wanted := t.Flags().Bool(name, false, "stop when standard input is closed")
	_ = t.Flags().MarkHidden(name)
	t.PersistentPreRun = func(*cobra.Command, []string) {
		if !*wanted {
			return
		}
		ctx, cancel := context.WithCancel(t.Context())
		t.SetContext(ctx)
		go func() {
			_, _ = io.Copy(io.Discard, t.InOrStdin())
			cancel()
		}()
	}
}

func topCommand() *cobra.Command {
	var flags command.Top
	t := newTool(flags.Define())
	t.ValidArgsFunction = t.completeServices
	t.stopWithInput()
	t.RunE = func(_ *cobra.Command, args []string) error {
		var shown uint
		var showErr error
		err := t.withNode(func(node *inspect.Node) error {
			return node.Top(t.Context(), report.Qualify(strings.Join(args, "")), flags.Interval,
				func(top *report.Top) bool {
					top.Rows = int(flags.Rows)
					showErr = t.output.Refresh(top)
					shown++
					return showErr == nil && shown != flags.Count
				})
		})
		return errors.Join(err, showErr)
	}
	return t.Command
}

var protocols = map[string]model.Protocol{"tcp": model.TCP, "udp": model.UDP, "sctp": model.SCTP}

func explainCommand() *cobra.Command {
	var flags command.Explain
	t := newTool(flags.Define())
	t.RunE = func(_ *cobra.Command, args []string) error {
		return t.show(func(node *inspect.Node) (report.Report, error) { return t.explain(node, &flags, args[0]) })
	}
	return t.Command
}

func (t *tool) explain(node *inspect.Node, flags *command.Explain, target string) (report.Report, error) {
	clients, err := node.ResolveClient(t.Context(), flags.From)
	if err != nil {
		return nil, err
	}
	if command.IsDNSName(target) {
		return node.ExplainName(t.Context(), clients[0], target, dns.StringToType[strings.ToUpper(flags.Type.String())])
	}
	protocol := protocols[flags.Protocol.String()]
	to, err := netip.ParseAddrPort(target)
	if err != nil {
		if !t.Flags().Changed("protocol") {
			protocol = 0
		}
		if to, protocol, err = node.ResolveService(target, protocol, clients); err != nil {
			return nil, err
		}
	}
	to = netip.AddrPortFrom(to.Addr().Unmap(), to.Port())
	inFamily := slices.IndexFunc(clients, func(client netip.Addr) bool { return client.Is4() == to.Addr().Is4() })
	return node.Explain(t.Context(), protocol, clients[max(inFamily, 0)], to)
}

func doctorCommand() *cobra.Command {
	t := newTool(command.Doctor())
	t.Flags().Uint32("fwmark", 0, "deprecated: accepted, with no effect")
	t.RunE = func(*cobra.Command, []string) error { return t.output.Show(inspect.Doctor(t.paths)) }
	return t.Command
}
