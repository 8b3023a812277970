package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice-proxy/sluice/pkg/internal/app/inspect"
)

// word is a flag that takes one of a few words, in either case.
type word struct {
	value   string
	choices []string
}

func addWord(command *cobra.Command, name, shorthand, initial, usage string, choices ...string) *word {
	w := &word{initial, choices}
	command.Flags().VarP(w, name, shorthand, usage+": "+strings.Join(choices, ", "))
	complete(command, name, choices...)
	return w
}

func (w *word) String() string { return w.value }
func (*word) Type() string     { return "string" }

func (w *word) Set(text string) error {
	if text = strings.ToLower(text); !slices.Contains(w.choices, text) {
		return errors.New("must be one of " + strings.Join(w.choices, ", "))
	}
	w.value = text
	return nil
}

func addOutput(command *cobra.Command) *word {
	return addWord(command, "output", "o", "text", "form of the output", "text", "json")
}

// badNews is the exit status of a tool that worked, and found something wrong.
type badNews struct{}

func (badNews) Error() string { return "" }
func (badNews) ExitCode() int { return 2 }

func show(command *cobra.Command, output *word, report inspect.Report) (err error) {
	if output.value == "json" {
		err = json.NewEncoder(command.OutOrStdout()).Encode(report)
	} else {
		err = inspect.WriteText(command.OutOrStdout(), report)
	}
	if err != nil {
		return fmt.Errorf("write the report: %w", err)
	}
	if !report.OK() {
		return badNews{}
	}
	return nil
}
