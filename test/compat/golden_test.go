package compat

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

var update = flag.Bool("update", false, "rewrite testdata from the release's binary")

// facts are what a binary was seen to offer. A golden file has one on each line, so an addition is a new line, and
// a removal or a change of type is a missing one.
type facts []string

func (f *facts) add(format string, args ...any) {
	fact := strings.TrimSpace(fmt.Sprintf(format, args...))
	if !slices.Contains(*f, fact) {
		*f = append(*f, fact)
	}
}

func (f facts) sorted() facts { return slices.Sorted(slices.Values(f)) }

func (f facts) without(others facts) facts {
	return slices.DeleteFunc(slices.Clone(f), func(fact string) bool { return slices.Contains(others, fact) })
}

func (f facts) String() string { return strings.Join(f, "\n") + "\n" }

// addShape adds the path and the JSON type of each value in a document.
func (f *facts) addShape(t *testing.T, subject string, document []byte) {
	t.Helper()
	var value any
	lab.Must(t, json.Unmarshal(document, &value))
	f.addValue(subject+": $", value)
}

func (f *facts) addValue(path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		f.add("%s object", path)
		for name, member := range value {
			// These keys are the names of a format's maps, which are no promise.
			if strings.HasSuffix(path, ".lostEntries") {
				name = "*"
			}
			f.addValue(path+"."+name, member)
		}
	case []any:
		f.add("%s array", path)
		for _, element := range value {
			f.addValue(path+"[]", element)
		}
	case string:
		f.add("%s string", path)
	case float64:
		f.add("%s number", path)
	case bool:
		f.add("%s boolean", path)
	}
}

func readGolden(t *testing.T, name string) []byte {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", name))
	lab.Must(t, err)
	return text
}

func readFacts(t *testing.T, name string) facts {
	t.Helper()
	return strings.Split(strings.TrimSpace(string(readGolden(t, name))), "\n")
}

// updateGolden does nothing without -update. Give it only what came from the release.
func updateGolden(t *testing.T, name, text string) {
	t.Helper()
	if *update {
		lab.Must(t, os.WriteFile(filepath.Join("testdata", name), []byte(text), 0o644))
	}
}

// expectOfRelease fails t unless the golden file says just what the release does. So no line can be deleted from
// it to let a change through.
func expectOfRelease(t *testing.T, name string, seen facts) {
	t.Helper()
	updateGolden(t, name, seen.String())
	expectSame(t, name, readFacts(t, name), seen)
}

func expectSame(t *testing.T, name string, golden, seen facts) {
	t.Helper()
	if untrue := golden.without(seen); len(untrue) > 0 {
		t.Errorf("%s says what is not true of the release:\n%s", name, untrue)
	}
	if omitted := seen.without(golden); len(omitted) > 0 {
		t.Errorf("%s omits what the release offers:\n%s", name, omitted)
	}
}

// expectOfToday fails t unless today's binary offers all that the golden file lists.
func expectOfToday(t *testing.T, name string, seen facts) {
	t.Helper()
	golden := readFacts(t, name)
	if gone := golden.without(seen); len(gone) > 0 {
		t.Errorf("sluice no longer offers this of %s:\n%s\nWhat is new:\n%s", name, gone, seen.without(golden))
	}
}
