package report

import (
	"errors"
	"slices"
	"strings"
)

// Word is a flag that takes one of a few words, in either case.
type Word struct {
	Value *string
	// Choices are in lower case. Spell converts the chosen word to the case in which it is stored.
	Choices []string
	Spell   func(string) string
}

func (w Word) String() string { return *w.Value }

// Type implements pflag.Value.
func (Word) Type() string { return "string" }

// Set implements pflag.Value.
func (w Word) Set(text string) error {
	if !slices.Contains(w.Choices, strings.ToLower(text)) {
		return errors.New("must be one of " + strings.Join(w.Choices, ", "))
	}
	*w.Value = w.Spell(text)
	return nil
}
