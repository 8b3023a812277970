package cli

import (
	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/app/demo"
)

func demoCommand() *cobra.Command {
	command := &cobra.Command{
		Use: "demo", Short: "Show sluice at work, on a node and pods in private namespaces", Args: cobra.NoArgs,
	}
	keep := command.Flags().Bool("keep", false, "leave the demo up to explore, until Ctrl-C")
	command.RunE = func(command *cobra.Command, _ []string) error {
		return demo.Run(command.Context(), command.OutOrStdout(), *keep)
	}
	return command
}
