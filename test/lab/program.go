package lab

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Program finds a program on PATH, in the system's directories or where
// tools/setup puts it.
func Program(t TB, name string) string {
	t.Helper()
	candidates := []string{name, "/usr/sbin/" + name, "/sbin/" + name}
	if root, err := checkout(); err == nil {
		candidates = append(candidates, filepath.Join(root, ".tools", "bin", name))
	}
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	t.Fatalf("%s is not installed: run make setup", name)
	return ""
}

// Command prepares a program for Host.SpawnCommand.
func Command(t TB, program string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(context.Background(), Program(t, program), args...)
	cmd.Env = environment()
	return cmd
}

// environment is this process's, without the web proxies and the cluster that
// programs would otherwise try to reach.
func environment() []string {
	inherited := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(strings.ToUpper(variable), "=")
		return strings.HasSuffix(name, "_PROXY") || strings.HasPrefix(name, "KUBE")
	})
	// A program built with the race detector sleeps for a second as it exits.
	return append(inherited, "GORACE=atexit_sleep_ms=0")
}

// Race reports whether this program, and so the sluice that it builds, has the
// race detector, which costs much time and memory.
func Race() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// Binary returns the path of sluice: $SLUICE_BINARY, or else a build of the checkout.
func Binary(t TB) string {
	t.Helper()
	path, err := binary()
	Must(t, err)
	return path
}

var binary = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("SLUICE_BINARY"); path != "" {
		return filepath.Abs(path)
	}
	root, err := checkout()
	if err != nil {
		return "", err
	}
	return build(root)
})

// build keeps its output between runs, where go build need not link it again.
func build(root string) (string, error) {
	dir, args := filepath.Join(root, "bin", "test"), []string{"build"}
	if Race() {
		dir, args = filepath.Join(root, "bin", "race"), append(args, "-race")
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	// Packages are tested side by side, and only one may build at a time.
	lock, err := os.Open(dir)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", fmt.Errorf("lock %s: %w", dir, err)
	}

	path := filepath.Join(dir, "sluice")
	cmd := exec.CommandContext(context.Background(), "go", append(args, "-o", path, "./cmd/sluice")...)
	cmd.Dir = root
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build sluice (tests have no network: run go mod download first): %w\n%s", err, output)
	}
	return path, noteSources(root)
}

// noteSources lists the daemon's directories. go test watches what a test opens,
// and would otherwise repeat a cached result after the daemon has changed.
func noteSources(root string) error {
	var err error
	for _, dir := range []string{"cmd", "internal", "pkg", "userspace"} {
		err = errors.Join(err,
			filepath.WalkDir(filepath.Join(root, dir), func(string, fs.DirEntry, error) error { return nil }))
	}
	return err
}

// checkout finds the root of the repository above the working directory.
var checkout = sync.OnceValues(func() (string, error) {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, missing := os.Stat(filepath.Join(dir, "cmd", "sluice")); missing == nil {
			return dir, nil
		}
	}
	return "", errors.Join(err, errors.New("no checkout of sluice is above the working directory: set SLUICE_BINARY"))
})
