package plugin

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

func showGroups[R report.Report](
	ctx context.Context, o *options, output command.Output, commandLine []string, c comparison[R],
) error {
	f, err := o.gather(ctx)
	if err != nil {
		return err
	}
	answers, silences := ask[R](ctx, f, commandLine)
	// If the tool gives the same error on every node, the command line is the likely cause, so it is reported as a plain error.
	if len(answers) == 0 && len(silences) == 1 && silences[0].fromTool {
		return errors.New(silences[0].Error)
	}
	return output.Show(group(answers, silences, c))
}

func (o *options) statusCommand() *cobra.Command {
	tool := command.Status()
	remote, output := forward(tool), command.AddOutput(tool)
	tool.RunE = func(*cobra.Command, []string) error {
		return showGroups(tool.Context(), o, output, remote.commandLine(nil), comparison[*nodeStatus]{})
	}
	return tool
}

func (o *options) doctorCommand() *cobra.Command {
	tool := command.Doctor()
	remote, output := forward(tool), command.AddOutput(tool)
	tool.RunE = func(*cobra.Command, []string) error {
		return showGroups(tool.Context(), o, output, remote.commandLine(nil), comparison[*report.Diagnosis]{})
	}
	return tool
}

func (o *options) servicesCommand() *cobra.Command {
	var flags command.Services
	tool := flags.Define()
	remote, output := forward(tool), command.AddOutput(tool)
	tool.RunE = func(_ *cobra.Command, args []string) error {
		essence := func(s *report.Services) *report.Services {
			s.Detailed = flags.Query(args).IsNarrow()
			return essenceOfServices(s)
		}
		return showGroups(tool.Context(), o, output, remote.commandLine(args),
			comparison[*report.Services]{essence, addOpenFlows})
	}
	return tool
}

// essenceOfServices returns a copy without each node's own counters and timers. It also edits s: where no traffic
// policy is Local, it drops the endpoints' Local set, which differs on each node and has no effect.
func essenceOfServices(s *report.Services) *report.Services {
	essence := &report.Services{Ports: slices.Clone(s.Ports)}
	local := model.LocalSet.String()
	for i := range s.Ports {
		port := &s.Ports[i]
		endpoints := make([]report.Endpoint, len(port.Endpoints))
		for j := range port.Endpoints {
			e := &port.Endpoints[j]
			if port.InternalPolicy != local && port.ExternalPolicy != local {
				e.Sets = slices.DeleteFunc(e.Sets, func(set string) bool { return set == local })
			}
			endpoints[j] = *e
			endpoints[j].OpenFlows, endpoints[j].SlowStartSeconds, endpoints[j].Health = 0, 0, report.Health{Cause: e.Cause}
		}
		essence.Ports[i].Endpoints = endpoints
	}
	return essence
}

func addOpenFlows(group, other *report.Services) {
	for i := range group.Ports {
		for j := range group.Ports[i].Endpoints {
			group.Ports[i].Endpoints[j].OpenFlows += other.Ports[i].Endpoints[j].OpenFlows
		}
	}
}

func (o *options) explainCommand() *cobra.Command {
	var flags command.Explain
	tool := flags.Define()
	remote, output := forward(tool), command.AddOutput(tool)
	tool.RunE = func(_ *cobra.Command, args []string) error {
		if err := o.narrowToPod(tool.Context(), flags.From); err != nil {
			return err
		}
		if command.IsDNSName(args[0]) {
			return showGroups(tool.Context(), o, output, remote.commandLine(args),
				comparison[*report.NameExplanation]{essence: essenceOfName})
		}
		return showGroups(tool.Context(), o, output, remote.commandLine(args),
			comparison[*report.Explanation]{essence: essenceOfExplanation})
	}
	return tool
}

// narrowToPod limits the command to the client's node when the client is given as a pod, since no other node handles
// that pod's connections to Services.
func (o *options) narrowToPod(ctx context.Context, client string) error {
	if _, err := netip.ParseAddr(client); err == nil || client == "" || len(o.nodes) > 0 {
		return nil
	}
	c, err := o.connect()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	var pod corev1.Pod
	namespace, name, _ := strings.Cut(report.Qualify(client), "/")
	if err := c.get(ctx, "/api/v1/namespaces/"+url.PathEscape(namespace)+"/pods/"+url.PathEscape(name), nil,
		&pod); err != nil {
		return fmt.Errorf("--from: %w", err)
	}
	if pod.Spec.NodeName == "" {
		return fmt.Errorf("--from: the pod %q is on no node", client)
	}
	o.nodes = []string{pod.Spec.NodeName}
	return nil
}

func essenceOfExplanation(e *report.Explanation) *report.Explanation {
	essence := *e
	essence.From, essence.Link, essence.Choice, essence.Owners, essence.Failing = "", "", "", nil,
		map[string]report.Health{}
	for address, health := range e.Failing {
		essence.Failing[address] = report.Health{Cause: health.Cause}
	}
	return &essence
}

// essenceOfName drops what differs between nodes that agree: the records' TTLs and order, and which cache or server
// answered.
func essenceOfName(e *report.NameExplanation) *report.NameExplanation {
	essence := new(report.NameExplanation)
	for _, step := range e.Steps {
		var records []string
		for _, record := range step.Records {
			if fields := strings.Fields(record); len(fields) > 1 {
				records = append(records, strings.Join(slices.Delete(fields, 1, 2), " "))
			}
		}
		slices.Sort(records)
		essence.Steps = append(essence.Steps, contract.NameStep{Name: step.Name, Rcode: step.Rcode, Records: records})
	}
	return essence
}
