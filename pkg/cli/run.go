package cli

import (
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/app/daemon"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/logging"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
)

func runCommand(name string) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: "Serve this node's Services", Args: cobra.NoArgs}
	flags := config.AddFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return run(cmd, flags) }
	cmd.SetHelpFunc(func(cmd *cobra.Command, _ []string) {
		fmt.Fprintf(cmd.OutOrStdout(), "%s. It takes kube-proxy's flags and configuration file.\n\nUsage:\n  %s\n\n",
			cmd.Short, cmd.UseLine())
		_ = flags.WriteHelp(cmd.OutOrStdout())
	})
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if choices := config.Choices(flag); choices != nil {
			command.Complete(cmd, flag.Name, choices...)
		}
	})
	return cmd
}

func run(cmd *cobra.Command, flags *config.Flags) error {
	switch {
	case flags.Actions.Version != "false":
		_, err := fmt.Fprintln(cmd.OutOrStdout(), version.Get())
		return err
	case flags.Actions.Cleanup:
		return daemon.Cleanup(cmd.Context(), flags.Paths(), 0, plainLog(cmd))
	}
	c, log, err := configure(cmd, flags)
	switch {
	case err != nil:
		return err
	case flags.Actions.WriteConfigTo != "":
		return c.WriteFile(flags.Actions.WriteConfigTo)
	case flags.Actions.InitOnly:
		return daemon.TuneConntrack(c.Conntrack)
	}
	return daemon.Run(cmd.Context(), c, log)
}

func configure(cmd *cobra.Command, flags *config.Flags) (*config.Config, *slog.Logger, error) {
	c, err := flags.Config()
	if err != nil {
		return nil, nil, err
	}
	log := logging.New(cmd.ErrOrStderr(), c.Logging)
	logging.CaptureLibraries(log, c.Logging.Verbosity)
	for _, warning := range c.Warnings {
		log.Warn(warning)
	}
	return c, log, nil
}

func plainLog(cmd *cobra.Command) *slog.Logger {
	return logging.New(cmd.ErrOrStderr(), logging.Options{Format: logging.Text})
}

func cleanupCommand() *cobra.Command {
	var paths config.Paths
	cmd := &cobra.Command{
		Use:   "cleanup",
		Short: "Remove all that sluice has made on this node",
		Long: "Remove sluice's programs, maps, links, routes and state directory. It needs no API server, and " +
			"refuses while a daemon runs. Flows carry on in conntrack, except those that the first release began.",
		Args: cobra.NoArgs,
	}
	paths.AddFlags(cmd.Flags())
	timeout := cmd.Flags().Duration("wait-for-kube-proxy", 0,
		"first wait this long for kube-proxy's rules to appear, and fail if they do not")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return daemon.Cleanup(cmd.Context(), paths, *timeout, plainLog(cmd))
	}
	return cmd
}
