package released

import (
	"strings"
	"testing"
)

func TestAMissingCommitIsExplained(t *testing.T) {
	checkout := t.TempDir()
	if _, err := output(command(checkout, "git", "init")); err != nil {
		t.Fatal(err)
	}
	_, err := cached(checkout)
	if err == nil || !strings.Contains(err.Error(), Commit) || !strings.Contains(err.Error(), "git fetch --unshallow") {
		t.Errorf("got %v, want an error that names the commit and the way to get it", err)
	}
}
