// Package command holds what the command lines of sluice and of its kubectl plugin share.
package command

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"unicode"

	"github.com/spf13/cobra"
)

// exitCoder is an error that picks the exit code. If its text is empty, Main prints nothing, which suits a command
// whose report has already described the problem.
type exitCoder interface {
	error
	ExitCode() int
}

// Main runs a command on its arguments, and returns the exit code.
// The first SIGTERM or SIGINT cancels the command's context, and
// a second one ends the process.
func Main(command *cobra.Command, args []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	context.AfterFunc(ctx, stop)

	command.SilenceErrors, command.SilenceUsage = true, true
	command.SetFlagErrorFunc(func(failed *cobra.Command, err error) error {
		return fmt.Errorf("%w (see '%s --help')", err, failed.CommandPath())
	})
	command.SetArgs(args)
	err := command.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if text := strings.TrimSpace(err.Error()); text != "" {
		fmt.Fprintln(os.Stderr, "sluice:", EscapeControls(text))
	}
	if coded, ok := errors.AsType[exitCoder](err); ok {
		return coded.ExitCode()
	}
	return 1
}

// EscapeControls quotes control characters, so that text from a file or a flag cannot send escape sequences to the
// terminal.
func EscapeControls(text string) string {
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
