package command

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// AddWord defines a flag that takes one of the choices, with its completion.
func AddWord(command *cobra.Command, name, shorthand, initial, usage string, choices ...string) report.Word {
	w := report.Word{Value: &initial, Choices: choices, Spell: strings.ToLower}
	command.Flags().VarP(w, name, shorthand, usage+": "+strings.Join(choices, ", "))
	Complete(command, name, choices...)
	return w
}

// Complete has a shell offer the choices for a flag.
func Complete(command *cobra.Command, flag string, choices ...string) {
	_ = command.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
}

// Output prints a command's reports in the form that --output asks for.
type Output struct {
	command *cobra.Command
	form    report.Word
}

// AddOutput defines --output.
func AddOutput(command *cobra.Command) Output {
	return Output{command, AddWord(command, "output", "o", "text", "form of the output", "text", "json")}
}

// IsJSON reports whether --output asks for JSON.
func (o Output) IsJSON() bool { return o.form.String() == "json" }

// BadNews is the error of a tool that worked, and found something wrong.
type BadNews struct{}

func (BadNews) Error() string { return "" }

// ExitCode is 2, so that a script can tell bad news from a failure of the tool, which exits with 1.
func (BadNews) ExitCode() int { return 2 }

// Show prints the report, and returns BadNews unless it is OK.
func (o Output) Show(found report.Report) error {
	if err := report.Write(o.command.OutOrStdout(), found, o.IsJSON()); err != nil {
		return fmt.Errorf("write the report: %w", err)
	}
	if !found.OK() {
		return BadNews{}
	}
	return nil
}

// Refresh is Show for a live table. On a terminal the text replaces the screen.
func (o Output) Refresh(found report.Report) error {
	const homeAndClear = "\x1b[H\x1b[2J"
	out := o.command.OutOrStdout()
	if file, ok := out.(*os.File); ok && !o.IsJSON() && term.IsTerminal(int(file.Fd())) {
		fmt.Fprint(out, homeAndClear)
	}
	return o.Show(found)
}
