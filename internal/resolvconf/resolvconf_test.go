package resolvconf

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/internal/contract"
)

func write(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "resolv.conf")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestSearches(t *testing.T) {
	both := []string{"a.example", "b.example"}
	for text, want := range map[string][]string{
		"":                             nil,
		"search .\n":                   nil,
		"domain a.example\n":           nil,
		"# search a.example\n":         nil,
		"search a.example b.example":   both,
		"search A.example. b.example ": both,
		"search old\nnameserver 10.0.0.1\n\tsearch\ta.example b.example\n": both,
		"\ufeffsearch a.example b.example\r\noptions ndots:2\r\n":          both,
		"search a.example b.example a.example bad..name # office\n":        both,
	} {
		if got, err := Searches(write(t, text)); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q: got %q and %v, want %q", text, got, err, want)
		}
	}
}

func TestErrorsNameTheFile(t *testing.T) {
	for _, path := range []string{
		filepath.Join(t.TempDir(), "missing"), t.TempDir(), write(t, strings.Repeat("#", maxSize+1)),
		write(t, "\xff\xfes\x00e\x00"),
	} {
		if _, err := Searches(path); err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: got %v", path, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("search a.example. B ; c\r\nsearch .")
	f.Fuzz(func(t *testing.T, text string) {
		searches := parse(text)
		for _, suffix := range searches {
			if err := contract.CheckDomain(suffix); err != nil {
				t.Errorf("%q: %v", suffix, err)
			}
		}
		if again := parse("search " + strings.Join(searches, " ")); !slices.Equal(again, searches) {
			t.Errorf("%q reads back as %q", searches, again)
		}
	})
}
