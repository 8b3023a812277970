package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

func removalCommand() *cobra.Command {
	var paths config.Paths
	removal := &cobra.Command{
		Use:   "remove-kube-proxy-rules",
		Short: "Have the daemon take this node from a kube-proxy that has stopped",
		Long: "Have the daemon take this node's new flows, and then remove the rules of a kube-proxy that has " +
			"stopped. No connection is refused meanwhile.",
		Args: cobra.NoArgs,
	}
	paths.AddFlags(removal.Flags())
	removal.RunE = func(*cobra.Command, []string) error {
		removed, err := admin.RemoveKubeProxyRules(removal.Context(), paths.StateDir)
		for _, rules := range removed {
			fmt.Fprintln(removal.OutOrStdout(), "removed", rules)
		}
		return err
	}
	return removal
}
