// Package cli is the command line of the sluice binary.
package cli

import (
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
)

// Main runs the command that args name, the program's name first, and returns
// its exit code. The first SIGTERM or SIGINT cancels the command's context, and
// a second one ends the process.
func Main(args []string) int { return command.Main(commandFor(filepath.Base(args[0])), args[1:]) }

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
		topCommand(),
		doctorCommand(), cleanupCommand(), removalCommand(), checkAgentCommand(), probeCommand(), hollowCommand(),
		versionCommand(),
	)
	return root
}
