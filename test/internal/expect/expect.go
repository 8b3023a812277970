// Package expect holds the assertions that several suites share.
package expect

import (
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// Output fails the test unless the command exited with the code, and printed each of the texts.
func Output(t *testing.T, result lab.Result, code int, texts ...string) {
	t.Helper()
	if result.Code != code {
		t.Errorf("want status %d, got %s", code, result)
	}
	for _, text := range texts {
		if !strings.Contains(result.Stdout+result.Stderr, text) {
			t.Errorf("want %q, got %s", text, result)
		}
	}
}
