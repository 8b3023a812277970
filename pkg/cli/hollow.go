package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/app/hollow"
)

func hollowCommand() *cobra.Command {
	command := &cobra.Command{
		Use: "hollow", Short: "Load an API server as many nodes would, without touching this machine", Args: cobra.NoArgs,
		Long: "Run the watches, the model and the reconciler of many nodes over an in-memory data plane. It needs no " +
			"privileges,\n" +
			"and takes the flags of `sluice run`. The nodes are named after --hostname-override, with a number if " +
			"there are several.",
	}
	nodes := command.Flags().Int("nodes", 1, fmt.Sprintf("how many nodes to run, up to %d", hollow.MostNodes))
	flags := config.AddFlags(command.Flags())
	command.RunE = func(command *cobra.Command, _ []string) error {
		c, log, err := configure(command, flags)
		if err != nil {
			return err
		}
		return hollow.Run(command.Context(), c, *nodes, log)
	}
	return command
}
