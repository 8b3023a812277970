// Package released builds the released sluice from the repository's history, for tests and benchmarks.
package released

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Commit is the release.
const Commit = "2f6bb322fe8cd96b1bfdf13f127ea00088162d75"

// Binary returns the path of the build. The first call may need the network, for
// modules that the checkout no longer uses.
var Binary = sync.OnceValues(func() (string, error) {
	module, err := output(command("", "go", "env", "GOMOD"))
	if err != nil {
		return "", fmt.Errorf("find the checkout: %w", err)
	}
	return cached(filepath.Dir(strings.TrimSpace(string(module))))
})

// cached returns the release's binary under the checkout's bin directory, and builds it if it is not there.
func cached(checkout string) (string, error) {
	dir := filepath.Join(checkout, "bin", "release-"+Commit[:7])
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	// Test packages run side by side. One builds, and the others wait for it.
	lock, err := os.Open(dir)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", fmt.Errorf("lock %s: %w", dir, err)
	}

	path := filepath.Join(dir, "sluice")
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	// The binary gets its name last, so that an interrupted build is not taken for a finished one.
	if err := build(checkout, path+".new"); err != nil {
		return "", err
	}
	return path, os.Rename(path+".new", path)
}

func build(checkout, path string) error {
	archive, err := output(command(checkout, "git", "archive", Commit))
	if err != nil {
		return fmt.Errorf("read the released commit %s (in a shallow clone, run git fetch --unshallow): %w", Commit, err)
	}
	source, err := os.MkdirTemp("", "release")
	if err != nil {
		return err
	}
	defer os.RemoveAll(source)
	unpack := command(source, "tar", "-x")
	unpack.Stdin = bytes.NewReader(archive)
	if _, err := output(unpack); err != nil {
		return fmt.Errorf("unpack the release: %w", err)
	}

	compile := command(source, "go", "build", "-race=false", "-buildvcs=false", "-o", path, "./cmd/sluice")
	compile.Env = append(compile.Environ(), "CGO_ENABLED=0", "GOWORK=off")
	if _, err := output(compile); err != nil {
		return fmt.Errorf("build the release: %w", err)
	}
	return nil
}

func command(dir, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), program, args...)
	cmd.Dir = dir
	return cmd
}

// output is cmd.Output, with the program's complaint in the error.
func output(cmd *exec.Cmd) ([]byte, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", cmd.Args[0], err, strings.TrimSpace(stderr.String()))
	}
	return stdout, nil
}
