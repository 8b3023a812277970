package cli

import (
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
)

func versionCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Print the version and the commit", Args: cobra.NoArgs}
	output := command.AddOutput(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if output.IsJSON() {
			return json.NewEncoder(cmd.OutOrStdout()).Encode(version.Get())
		}
		_, err := fmt.Fprintln(cmd.OutOrStdout(), version.Get())
		return err
	}
	return cmd
}
