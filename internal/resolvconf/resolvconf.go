// Package resolvconf reads the search list of a resolv.conf file.
package resolvconf

import (
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/sluice-proxy/sluice/internal/contract"
)

// maxSize is far above any real file: a search list has at most 2048 characters.
const maxSize = 1 << 20

// Searches returns the search list of the file at path. An empty path has none,
// as for the kubelet.
func Searches(path string) ([]string, error) {
	if path == "" {
		return nil, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("read the search list: %w", err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxSize+1))
	if err != nil {
		return nil, fmt.Errorf("read the search list: %w", err)
	}
	if len(text) > maxSize {
		return nil, fmt.Errorf("read the search list: %s is larger than 1 MiB", path)
	}
	if strings.ContainsRune(string(text), 0) {
		return nil, fmt.Errorf("read the search list: %s is not plain text (save it as UTF-8)", path)
	}
	return parse(string(text)), nil
}

// parse follows the kubelet, whose reading is what pods get: the last "search"
// line counts and "domain" lines do not.
func parse(text string) []string {
	var searches []string
	text = strings.TrimPrefix(text, "\ufeff")
	for line := range strings.FieldsFuncSeq(text, func(c rune) bool { return c == '\n' || c == '\r' }) {
		if i := strings.IndexAny(line, "#;"); i >= 0 {
			line = line[:i]
		}
		if fields := strings.Fields(line); len(fields) > 0 && fields[0] == "search" {
			searches = fields[1:]
		}
	}
	return contract.CleanSuffixes(searches)
}
