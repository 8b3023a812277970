package manifests

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"sigs.k8s.io/yaml"
)

// document is one YAML or JSON document of a file.
type document struct {
	text []byte
	// line is the number of its first line in the file.
	line int
}

// fault is something wrong in a document, at a line that counts from 1 there.
type fault struct {
	line int
	text string
	// harmless is true when the object is served all the same, or was never meant to be.
	harmless bool
}

// maxDocuments is more than the Services and slices that a node has room for.
const maxDocuments = 500_000

// splitDocuments takes a file as people save it: with or without a byte order mark, in UTF-8
// or UTF-16, with any line ending. It stops once it has more than maxDocuments.
func splitDocuments(data []byte) []document {
	if decoded, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data); err == nil {
		data = decoded
	}
	if !bytes.Contains(data, []byte("\n")) {
		data = bytes.ReplaceAll(data, []byte("\r"), []byte("\n"))
	}
	if documents, isJSON := splitJSON(data); isJSON {
		return documents
	}
	var documents []document
	start, end, first, number := 0, 0, 1, 1
	for line := range bytes.Lines(data) {
		if len(documents) > maxDocuments {
			break
		}
		if isMarker(line, "---") || isMarker(line, "...") {
			documents = append(documents, document{data[start:end], first})
			start, first = end+len("---"), number
		} else if bytes.HasPrefix(line, []byte("%YAML ")) && len(bytes.TrimSpace(data[start:end])) == 0 {
			start, first = end+len(line), number+1
		}
		end, number = end+len(line), number+1
	}
	return append(documents, document{data[start:], first})
}

func isMarker(line []byte, marker string) bool {
	rest, found := bytes.CutPrefix(line, []byte(marker))
	return found && (len(rest) == 0 || bytes.IndexByte([]byte(" \t\r\n"), rest[0]) >= 0)
}

// splitJSON reports false unless data is a series of JSON objects.
func splitJSON(data []byte) ([]document, bool) {
	if !bytes.HasPrefix(bytes.TrimSpace(data), []byte("{")) {
		return nil, false
	}
	var documents []document
	decoder := json.NewDecoder(bytes.NewReader(data))
	for start, line := 0, 1; len(documents) <= maxDocuments; {
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return documents, errors.Is(err, io.EOF)
		}
		text := data[start:decoder.InputOffset()]
		documents = append(documents, document{text, line})
		start, line = start+len(text), line+bytes.Count(text, []byte("\n"))
	}
	return documents, true
}

var yamlError = regexp.MustCompile(`(?s)line (\d+): (.*)`)

// toJSON returns "null" for a document with nothing in it.
func toJSON(text []byte) ([]byte, *fault) {
	if json.Valid(text) {
		return text, nil
	}
	converted, err := yaml.YAMLToJSON(text)
	if err == nil {
		return converted, nil
	}
	if match := yamlError.FindStringSubmatch(err.Error()); match != nil {
		line, _ := strconv.Atoi(match[1])
		return nil, &fault{line: line, text: match[2]}
	}
	return nil, &fault{line: 1, text: strings.TrimPrefix(err.Error(), "yaml: ")}
}

func (f fault) describe(path string, d document) string {
	return fmt.Sprintf("%s:%d: %s", path, d.line+f.line-1, f.text)
}
