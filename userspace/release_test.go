package userspace

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"testing"
)

// The release accepted a client before it dialled. Today's relay takes such a connection over with the endpoint
// that it has, and tries no other, so it does not read these keys.
var unreadKeys = regexp.MustCompile(`^\$\.tcp\.connections\[\d+\]\.(dialing|tried\[\d+\])$`)

// A key that was renamed, removed or given another type would not survive the trip through today's types.
func TestTheSnapshotKeepsEveryKeyOfTheRelease(t *testing.T) {
	released, err := os.ReadFile("../test/compat/testdata/snapshot.json")
	if err != nil {
		t.Fatal(err)
	}
	var s state
	err = json.Unmarshal(released, &s)
	if err != nil {
		t.Fatalf("read the release's snapshot: %v", err)
	}
	rewritten, err := json.Marshal(s)
	if err != nil {
		t.Fatal(err)
	}

	kept := leavesOf(t, rewritten)
	for path, want := range leavesOf(t, released) {
		if kept[path] != want && !unreadKeys.MatchString(path) {
			t.Errorf("%s came back as %q, want %q", path, kept[path], want)
		}
	}
}

// leavesOf returns each plain value of a JSON document by its path.
func leavesOf(t *testing.T, document []byte) map[string]string {
	t.Helper()
	decoder := json.NewDecoder(bytes.NewReader(document))
	decoder.UseNumber() // A float64 would round a port's id.
	var root any
	err := decoder.Decode(&root)
	if err != nil {
		t.Fatal(err)
	}
	leaves := map[string]string{}
	addLeaves(leaves, "$", root)
	return leaves
}

func addLeaves(leaves map[string]string, path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		for name, member := range value {
			addLeaves(leaves, path+"."+name, member)
		}
	case []any:
		for i, element := range value {
			addLeaves(leaves, fmt.Sprintf("%s[%d]", path, i), element)
		}
	default:
		leaves[path] = fmt.Sprint(value)
	}
}
