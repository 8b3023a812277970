package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// manifestDir keeps each applied Object in a file of its own.
type manifestDir struct{ path, scratch string }

func newManifestDir(t TB, parent string) manifestDir {
	t.Helper()
	dir := manifestDir{path: filepath.Join(parent, "manifests"), scratch: filepath.Join(parent, "scratch")}
	Must(t, errors.Join(os.Mkdir(dir.path, 0o755), os.Mkdir(dir.scratch, 0o755)))
	return dir
}

func (d manifestDir) replace(owner identity, _, documents []document) error {
	name := fmt.Sprintf("%s_%s_%s.yaml", strings.ToLower(owner.kind.Kind), owner.namespace, owner.name)
	if len(documents) == 0 {
		if err := os.Remove(filepath.Join(d.path, name)); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	var content []byte
	for _, document := range documents {
		content = fmt.Appendf(content, "---\n%s\n", document.json)
	}
	// The rename keeps a proxy from reading half a file.
	if err := os.WriteFile(filepath.Join(d.scratch, name), content, 0o600); err != nil {
		return err
	}
	return os.Rename(filepath.Join(d.scratch, name), filepath.Join(d.path, name))
}
