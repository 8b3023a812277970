package cli

import (
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/app/probing"
)

// checkAgentCommand is what the pods of `kubectl sluice check` run.
func checkAgentCommand() *cobra.Command {
	agent := &cobra.Command{Use: "check-agent", Short: "Serve or probe for 'kubectl sluice check'", Hidden: true}
	agent.AddCommand(&cobra.Command{
		Use: "serve", Short: "Answer probes", Args: cobra.NoArgs,
		RunE: func(c *cobra.Command, _ []string) error { return probing.Serve(c.Context(), probing.Port) },
	}, &cobra.Command{
		Use: "wait", Short: "Keep a pod running", Args: cobra.NoArgs,
		Run: func(c *cobra.Command, _ []string) { <-c.Context().Done() },
	}, &cobra.Command{
		Use: "try PLAN", Short: "Make the probes of a plan in JSON, and print what went wrong with each",
		Args: cobra.ExactArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			var plan probing.Plan
			if err := json.Unmarshal([]byte(args[0]), &plan); err != nil {
				return fmt.Errorf("read the plan: %w", err)
			}
			return json.NewEncoder(c.OutOrStdout()).Encode(plan.Run(c.Context()))
		},
	})
	return agent
}
