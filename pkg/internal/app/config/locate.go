package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"

	yamlnode "go.yaml.in/yaml/v3"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/yamltree"
)

// locate adds the line and the field to an error from decode, which names neither.
func locate(tree yamltree.Tree, cause error) error {
	path := tree.PathOf(cause)
	if path == "" {
		return cause
	}
	return fmt.Errorf("line %d: %s: %w", tree.Line(path), path, plain(cause))
}

// plain restates an error about Go types in the terms of the file.
func plain(err error) error {
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return err
	}
	var want string
	switch mismatch.Type.Kind() {
	case reflect.Bool:
		want = "true or false"
	case reflect.String:
		want = "a string"
	case reflect.Slice:
		want = "a list"
	case reflect.Struct, reflect.Map:
		want = "a mapping"
	default:
		want = "a number that fits " + mismatch.Type.Kind().String()
	}
	return fmt.Errorf("found %s, expected %s", mismatch.Value, want)
}

// repeatedFields warns of each field that a later one of the same name replaces.
func repeatedFields(node *yamlnode.Node, prefix string) []string {
	var warnings []string
	lines := map[string]int{}
	for _, f := range yamltree.Fields(node) {
		if line, seen := lines[f.Key.Value]; seen {
			warnings = append(warnings, fmt.Sprintf("line %d: %s%s has no effect, since line %d sets it again", line,
				prefix, f.Key.Value, f.Key.Line))
		}
		lines[f.Key.Value] = f.Key.Line
		if prefix == "" {
			warnings = append(warnings, repeatedFields(f.Value, f.Key.Value+".")...)
		}
	}
	return warnings
}
