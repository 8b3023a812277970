package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/spf13/cobra"
)

func probeCommand() *cobra.Command {
	command := &cobra.Command{
		Use: "probe ready|live", Short: "Ask one daemon process whether it is ready or alive",
		ValidArgs: []string{"ready", "live"}, Args: cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
	}
	socket := command.Flags().String("socket", "", "`path` that the daemon was given as --probe-socket")
	_ = command.MarkFlagRequired("socket")
	command.RunE = func(command *cobra.Command, args []string) error { return probe(command.Context(), *socket, args[0]) }
	return command
}

func probe(ctx context.Context, socket, question string) error {
	client := http.Client{Timeout: 4 * time.Second, Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://sluice/"+question, http.NoBody)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return fmt.Errorf("the daemon does not answer: %w", errors.Unwrap(err))
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		return nil
	}
	reason, _ := io.ReadAll(io.LimitReader(response.Body, 4096))
	return fmt.Errorf("not %s: %s", question, reason)
}
