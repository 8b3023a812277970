package cli

import (
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/app/daemon"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/logging"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
)

func runCommand(name string) *cobra.Command {
	command := &cobra.Command{Use: name, Short: "Serve this node's Services", Args: cobra.NoArgs}
	flags := config.AddFlags(command.Flags())
	command.RunE = func(command *cobra.Command, _ []string) error { return run(command, flags) }
	command.SetHelpFunc(func(command *cobra.Command, _ []string) {
		fmt.Fprintf(command.OutOrStdout(), "%s. It takes kube-proxy's flags and configuration file.\n\nUsage:\n  %s\n\n", command.Short, command.UseLine())
		_ = flags.WriteHelp(command.OutOrStdout())
	})
	command.Flags().VisitAll(func(flag *pflag.Flag) {
		if choices := config.Choices(flag); choices != nil {
			complete(command, flag.Name, choices...)
		}
	})
	return command
}

func run(command *cobra.Command, flags *config.Flags) error {
	switch {
	case flags.Actions.Version != "false":
		_, err := fmt.Fprintln(command.OutOrStdout(), version.Get())
		return err
	case flags.Actions.Cleanup:
		return daemon.Cleanup(command.Context(), flags.Paths(), 0, plainLog(command))
	}
	c, log, err := configure(command, flags)
	switch {
	case err != nil:
		return err
	case flags.Actions.WriteConfigTo != "":
		return c.WriteFile(flags.Actions.WriteConfigTo)
	case flags.Actions.InitOnly:
		return daemon.TuneConntrack(c.Conntrack)
	}
	return daemon.Run(command.Context(), c, log)
}

func configure(command *cobra.Command, flags *config.Flags) (*config.Config, *slog.Logger, error) {
	c, err := flags.Config()
	if err != nil {
		return nil, nil, err
	}
	log := logging.New(command.ErrOrStderr(), c.Logging)
	logging.CaptureLibraries(log, c.Logging.Verbosity)
	for _, warning := range c.Warnings {
		log.Warn(warning)
	}
	return c, log, nil
}

func plainLog(command *cobra.Command) *slog.Logger {
	return logging.New(command.ErrOrStderr(), logging.Options{Format: logging.Text})
}

func complete(command *cobra.Command, flag string, choices ...string) {
	_ = command.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
}

func cleanupCommand() *cobra.Command {
	var paths config.Paths
	command := &cobra.Command{
		Use:   "cleanup",
		Short: "Remove all that sluice has made on this node",
		Long:  "Remove sluice's programs, maps, links, routes and state directory. It needs no API server, and refuses while a daemon runs. Flows that sluice carries end.",
		Args:  cobra.NoArgs,
	}
	paths.AddFlags(command.Flags())
	patience := command.Flags().Duration("wait-for-kube-proxy", 0, "first wait this long for kube-proxy's rules to appear, and fail if they do not")
	command.RunE = func(command *cobra.Command, _ []string) error {
		return daemon.Cleanup(command.Context(), paths, *patience, plainLog(command))
	}
	return command
}
