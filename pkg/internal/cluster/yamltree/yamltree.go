// Package yamltree answers two questions about a YAML document that a decoder does not: on which line a
// field stands, and how large its aliases would make it.
package yamltree

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Tree is a parsed document. The zero value has no fields.
type Tree struct{ Root *yaml.Node }

// Parse returns the zero Tree for a document that is empty or not valid.
func Parse(text []byte) Tree {
	var document yaml.Node
	if yaml.Unmarshal(text, &document) != nil || len(document.Content) == 0 {
		return Tree{}
	}
	return Tree{document.Content[0]}
}

// Field is one key and value of a mapping.
type Field struct{ Key, Value *yaml.Node }

// Fields returns nothing for a node that is no mapping.
func Fields(node *yaml.Node) []Field {
	if node.Kind != yaml.MappingNode {
		return nil
	}
	fields := make([]Field, 0, len(node.Content)/2)
	for pair := range slices.Chunk(node.Content, 2) {
		fields = append(fields, Field{pair[0], pair[1]})
	}
	return fields
}

// Line finds a field such as "spec.ports[1].port", or as much of it as the
// document has. A list without an index stands for its first item.
func (t Tree) Line(path string) int {
	if t.Root == nil {
		return 1
	}
	node, line := t.Root, t.Root.Line
	for _, step := range strings.FieldsFunc(path, func(r rune) bool { return r == '.' || r == '[' || r == ']' }) {
		index, notIndex := strconv.Atoi(step)
		if node.Kind == yaml.SequenceNode && index >= 0 && index < len(node.Content) {
			node = node.Content[index]
			if notIndex == nil {
				line = node.Line
				continue
			}
		}
		fields := Fields(node)
		at := slices.IndexFunc(fields, func(f Field) bool { return f.Key.Value == step })
		if at < 0 {
			break
		}
		line, node = fields[at].Key.Line, fields[at].Value
	}
	return line
}

// PathOf returns the field that an error of the JSON decoder is about, or "". A type that parses its own
// text, as a duration does, gives no field, but quotes the text.
func (t Tree) PathOf(err error) string {
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return mismatch.Field
	}
	if t.Root == nil {
		return ""
	}
	return pathOfQuoted(t.Root, err.Error())
}

func pathOfQuoted(node *yaml.Node, message string) string {
	for _, f := range Fields(node) {
		if f.Value.Value != "" && strings.HasSuffix(message, strconv.Quote(f.Value.Value)) {
			return f.Key.Value
		}
		if rest := pathOfQuoted(f.Value, message); rest != "" {
			return f.Key.Value + "." + rest
		}
	}
	return ""
}

// MaxExpansion is how many bytes aliases may add to a file. Ten thousand Services that each repeat
// thirty fields by alias come to about 20 MiB.
const MaxExpansion = 32 << 20

// ErrExpansion is for a file whose aliases add more than that.
var ErrExpansion = fmt.Errorf("the file's aliases (*name) add more than the limit of %d MiB to it", MaxExpansion>>20)

// nodeCost stands for the memory that any decoded value takes, besides its text.
const nodeCost = 32

// Expansion returns how many bytes the document's aliases add to it, or some number above MaxExpansion.
func (t Tree) Expansion() int {
	sizes, added := map[*yaml.Node]int{}, 0
	var measure func(node *yaml.Node) int
	measure = func(node *yaml.Node) int {
		// An anchor comes before its aliases. One that holds its own alias has no size yet, and the decoder refuses it.
		if node.Kind == yaml.AliasNode {
			added = min(added+sizes[node.Alias], MaxExpansion+1)
			return sizes[node.Alias]
		}
		size := nodeCost + len(node.Value)
		for _, child := range node.Content {
			size = min(size+measure(child), MaxExpansion+1)
		}
		if node.Anchor != "" {
			sizes[node] = size
		}
		return size
	}
	if t.Root != nil {
		measure(t.Root)
	}
	return added
}
