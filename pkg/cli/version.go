package cli

import (
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
)

func versionCommand() *cobra.Command {
	command := &cobra.Command{Use: "version", Short: "Print the version and the commit", Args: cobra.NoArgs}
	output := addOutput(command)
	command.RunE = func(command *cobra.Command, _ []string) error {
		if output.value == "json" {
			return json.NewEncoder(command.OutOrStdout()).Encode(version.Get())
		}
		_, err := fmt.Fprintln(command.OutOrStdout(), version.Get())
		return err
	}
	return command
}
