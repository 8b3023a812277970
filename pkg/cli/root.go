package cli

import (
	"github.com/spf13/cobra"
)

// commandFor returns what the binary does under the given name.
func commandFor(name string) *cobra.Command {
	if name == "kube-proxy" {
		return runCommand(name)
	}
	root := &cobra.Command{
		Use:   "sluice",
		Short: "sluice serves Kubernetes Services on a Linux node, in place of kube-proxy",
	}
	root.AddCommand(
		runCommand("run"), demoCommand(), statusCommand(), servicesCommand(), flowsCommand(), explainCommand(),
		doctorCommand(), cleanupCommand(), probeCommand(), hollowCommand(), versionCommand(),
	)
	return root
}
