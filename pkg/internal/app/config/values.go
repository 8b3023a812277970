package config

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
)

// choiceValue is a flag that takes one of a few words.
type choiceValue[T ~string] struct {
	value   *T
	allowed []T
}

// choiceVar defines a flag whose default is the first of the allowed words.
func choiceVar[T ~string](set *pflag.FlagSet, value *T, name, usage string, allowed ...T) {
	*value = allowed[0]
	set.Var(&choiceValue[T]{value: value, allowed: allowed}, name, usage+": "+listed(allowed))
}

func listed[T ~string](words []T) string { return strings.Join(texts(words), ", ") }

func texts[T ~string](words []T) []string {
	plain := make([]string, len(words))
	for i, word := range words {
		plain[i] = string(word)
	}
	return plain
}

// Choices returns the words that a flag accepts, or nil if the flag is not limited to a fixed set.
func Choices(flag *pflag.Flag) []string {
	if choice, ok := flag.Value.(interface{ choices() []string }); ok {
		return choice.choices()
	}
	return nil
}

func (c *choiceValue[T]) choices() []string { return texts(c.allowed) }
func (c *choiceValue[T]) String() string    { return string(*c.value) }
func (*choiceValue[T]) Type() string        { return "string" }

func (c *choiceValue[T]) Set(text string) error {
	if !slices.Contains(c.allowed, T(text)) {
		return fmt.Errorf("it must be one of %s", listed(c.allowed))
	}
	*c.value = T(text)
	return nil
}

// gatesValue is a list of Name=true and Name=false. Any name passes.
type gatesValue map[string]bool

func (*gatesValue) Type() string { return "gates" }

func (g *gatesValue) String() string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(*g)) {
		pairs = append(pairs, name+"="+strconv.FormatBool((*g)[name]))
	}
	return strings.Join(pairs, ",")
}

func (g *gatesValue) Set(text string) error {
	for pair := range strings.SplitSeq(text, ",") {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		name, value, _ := strings.Cut(pair, "=")
		enabled, err := strconv.ParseBool(strings.TrimSpace(value))
		if err != nil {
			return fmt.Errorf("%q is neither Name=true nor Name=false", pair)
		}
		if *g == nil {
			*g = gatesValue{}
		}
		(*g)[strings.TrimSpace(name)] = enabled
	}
	return nil
}
