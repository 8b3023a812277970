// Package kubectl is the command line of `kubectl sluice`.
package kubectl

import (
	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
	"github.com/sluice-proxy/sluice/pkg/internal/app/plugin"
)

// Main runs the command that args name, the program's name first, and returns its exit code.
func Main(args []string) int { return command.Main(plugin.Command(), args[1:]) }
