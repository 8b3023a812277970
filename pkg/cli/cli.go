// Package cli is the command line of the sluice binary.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"unicode"

	"github.com/spf13/cobra"
)

// exitCoder is an error that picks the exit code. With an empty text it prints
// nothing, for a command whose output has said it all.
type exitCoder interface {
	error
	ExitCode() int
}

// Main runs the command that args name, the program's name first, and returns
// its exit code. The first SIGTERM or SIGINT cancels the command's context, and
// a second one ends the process.
func Main(args []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	context.AfterFunc(ctx, stop)

	command := commandFor(filepath.Base(args[0]))
	command.SilenceErrors, command.SilenceUsage = true, true
	command.SetFlagErrorFunc(func(failed *cobra.Command, err error) error {
		return fmt.Errorf("%w (see '%s --help')", err, failed.CommandPath())
	})
	command.SetArgs(args[1:])
	err := command.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if text := strings.TrimSpace(err.Error()); text != "" {
		fmt.Fprintln(os.Stderr, "sluice:", escapeControls(text))
	}
	if coded, ok := errors.AsType[exitCoder](err); ok {
		return coded.ExitCode()
	}
	return 1
}

// escapeControls keeps text from a file or a flag from driving the terminal.
func escapeControls(text string) string {
	var escaped strings.Builder
	for _, r := range text {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			escaped.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}
