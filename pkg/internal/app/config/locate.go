package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	yamlnode "go.yaml.in/yaml/v3"
)

// The search for a faulty field stops at these bounds, which no real file reaches.
const (
	maxDepth  = 4
	maxFields = 100
)

// locate adds the line and the field to an error from decode, which knows
// neither. It finds them by decoding each field alone until one fails the same way.
func locate(root *yamlnode.Node, cause error) error {
	var trail []entry
	for depth, node := 0, root; depth < maxDepth; depth++ {
		candidates := entries(node)
		i := slices.IndexFunc(candidates[:min(len(candidates), maxFields)], func(e entry) bool {
			_, _, err := decode(only(append(trail, e)))
			return err != nil && err.Error() == cause.Error()
		})
		if i < 0 {
			break
		}
		trail, node = append(trail, candidates[i]), candidates[i].value
	}
	if len(trail) == 0 {
		return cause
	}
	var path []string
	for _, step := range trail {
		path = append(path, step.key.Value)
	}
	return fmt.Errorf("line %d: %s: %w", trail[len(trail)-1].key.Line, strings.Join(path, "."), plain(cause))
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

// entry is one key and value of a YAML mapping.
type entry struct {
	key, value *yamlnode.Node
}

// entries returns nothing for a node that is no mapping.
func entries(node *yamlnode.Node) []entry {
	if node.Kind != yamlnode.MappingNode {
		return nil
	}
	var all []entry
	for pair := range slices.Chunk(node.Content, 2) {
		all = append(all, entry{key: pair[0], value: pair[1]})
	}
	return all
}

// only returns a document that has just the field at the end of trail.
func only(trail []entry) *yamlnode.Node {
	node := trail[len(trail)-1].value
	for _, step := range slices.Backward(trail) {
		node = &yamlnode.Node{Kind: yamlnode.MappingNode, Content: []*yamlnode.Node{step.key, node}}
	}
	return node
}

// repeatedFields warns of each field that a later one of the same name replaces.
func repeatedFields(node *yamlnode.Node, prefix string) []string {
	var warnings []string
	lines := map[string]int{}
	for _, e := range entries(node) {
		if line, seen := lines[e.key.Value]; seen {
			warnings = append(warnings, fmt.Sprintf("line %d: %s%s has no effect, since line %d sets it again", line, prefix, e.key.Value, e.key.Line))
		}
		lines[e.key.Value] = e.key.Line
		if prefix == "" {
			warnings = append(warnings, repeatedFields(e.value, e.key.Value+".")...)
		}
	}
	return warnings
}
