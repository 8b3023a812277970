package cli

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"
	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/app/inspect"
)

const watchInterval = 2 * time.Second

// tool is a command that reports on the node's state.
type tool struct {
	*cobra.Command
	paths  config.Paths
	output *word
}

func newTool(use, short string, args cobra.PositionalArgs, report func(*inspect.Node, []string) (inspect.Report, error)) *tool {
	t := &tool{Command: &cobra.Command{Use: use, Short: short, Args: args, ValidArgsFunction: cobra.NoFileCompletions}}
	t.paths.AddFlags(t.Flags())
	t.output = addOutput(t.Command)
	t.RunE = func(command *cobra.Command, args []string) error {
		node, err := inspect.Open(command.Context(), t.paths)
		if err != nil {
			return err
		}
		defer node.Close()
		found, err := report(node, args)
		if err != nil {
			return err
		}
		return show(command, t.output, found)
	}
	return t
}

func statusCommand() *cobra.Command {
	return newTool("status", "Show the node's health, lanes, links and tables", cobra.NoArgs,
		func(node *inspect.Node, _ []string) (inspect.Report, error) { return node.Status() }).Command
}

// serviceName puts a bare name in the default namespace, as kubectl does.
func serviceName(text string) string {
	if text == "" || strings.Contains(text, "/") {
		return text
	}
	return "default/" + text
}

func servicesCommand() *cobra.Command {
	var t *tool
	t = newTool("services [NAMESPACE/NAME]", "Show frontends, endpoints and lanes", cobra.MaximumNArgs(1),
		func(node *inspect.Node, args []string) (inspect.Report, error) {
			return node.Services(t.Context(), serviceName(strings.Join(args, "")))
		})
	t.ValidArgsFunction = t.completeServices
	return t.Command
}

func (t *tool) completeServices(command *cobra.Command, _ []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	node, err := inspect.Open(command.Context(), t.paths)
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	defer node.Close()
	if services, err := node.Services(command.Context(), ""); err == nil {
		for i := range services.Ports {
			names = append(names, services.Ports[i].Service)
		}
	}
	return slices.Compact(names), cobra.ShellCompDirectiveNoFileComp
}

var protocols = map[string]model.Protocol{"tcp": model.TCP, "udp": model.UDP, "sctp": model.SCTP}

func flowsCommand() *cobra.Command {
	var (
		filter              inspect.Filter
		address             string
		failed, lost, watch bool
		protocol, carrier   *word
		t                   *tool
	)
	t = newTool("flows", "Show who talks to what, in Go or in the kernel", cobra.NoArgs, func(node *inspect.Node, _ []string) (_ inspect.Report, err error) {
		filter.Service, filter.Protocol, filter.Carrier = serviceName(filter.Service), protocols[protocol.value], carrier.value
		if filter.Address, err = parseAddresses(address); err != nil {
			return nil, err
		}
		switch {
		case failed:
			return node.Failures(filter)
		case lost:
			return node.LostFlows(t.Context(), filter)
		default:
			return node.Flows(filter)
		}
	})
	protocol = addWord(t.Command, "protocol", "", "", "only this protocol", "tcp", "udp", "sctp")
	carrier = addWord(t.Command, "carrier", "", "", "only flows with this carrier", "relay", "handoff", "direct", "remapped")
	t.Flags().StringVar(&filter.Service, "service", "", "only this Service, as `NAMESPACE/NAME`")
	t.Flags().StringVar(&address, "address", "", "only flows with an end at this `IP` or in this CIDR")
	t.Flags().Uint16Var(&filter.Port, "port", 0, "only flows with an end at this port")
	t.Flags().BoolVar(&failed, "failed", false, "show recent refusals, drops and failed dials instead")
	t.Flags().BoolVar(&lost, "lost", false, "show the flows that the daemon could not carry over when it started instead")
	t.MarkFlagsMutuallyExclusive("lost", "failed")
	t.MarkFlagsMutuallyExclusive("lost", "carrier")
	t.Flags().BoolVarP(&watch, "watch", "w", false, "show them again every 2 s")
	_ = t.RegisterFlagCompletionFunc("service", t.completeServices)
	once := t.RunE
	t.RunE = func(command *cobra.Command, args []string) error {
		for {
			if err := once(command, args); err != nil || !watch {
				return err
			}
			select {
			case <-command.Context().Done():
				return nil
			case <-time.After(watchInterval):
			}
		}
	}
	return t.Command
}

func parseAddresses(text string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(text); err == nil || text == "" {
		return netip.PrefixFrom(addr, addr.BitLen()), nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return prefix, fmt.Errorf("--address: %q is neither an IP address nor a CIDR", text)
	}
	return prefix, nil
}

func explainCommand() *cobra.Command {
	var from netip.Addr
	var protocol, qtype *word
	var t *tool
	t = newTool("explain ADDRESS:PORT | NAME", "Say what would happen to a connection, or what a DNS name resolves to", cobra.ExactArgs(1), func(node *inspect.Node, args []string) (inspect.Report, error) {
		if _, err := netip.ParseAddr(args[0]); err != nil && !strings.Contains(args[0], ":") {
			return node.ExplainName(t.Context(), from.Unmap(), args[0], dns.StringToType[strings.ToUpper(qtype.value)])
		}
		to, err := netip.ParseAddrPort(args[0])
		if err != nil {
			return nil, fmt.Errorf("%q is not an address and port, such as 10.96.0.1:443 or [fd00::1]:443", args[0])
		}
		return node.Explain(protocols[protocol.value], from.Unmap(), netip.AddrPortFrom(to.Addr().Unmap(), to.Port()))
	})
	protocol = addWord(t.Command, "protocol", "", "tcp", "the connection's protocol", "tcp", "udp", "sctp")
	qtype = addWord(t.Command, "type", "", "a", "the type of record to ask for", "a", "aaaa", "srv", "txt", "cname", "ptr")
	t.Flags().TextVar(&from, "from", netip.Addr{}, "the client's `IP`, if it is not this node")
	return t.Command
}

func doctorCommand() *cobra.Command {
	var paths config.Paths
	command := &cobra.Command{Use: "doctor", Short: "Check that this node suits sluice, and say how to fix it", Args: cobra.NoArgs}
	paths.AddFlags(command.Flags())
	command.Flags().Uint32("fwmark", 0, "deprecated: accepted, with no effect")
	output := addOutput(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		return show(command, output, inspect.Doctor(paths))
	}
	return command
}
