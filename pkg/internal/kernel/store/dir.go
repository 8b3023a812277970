package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

const productDir = "sluice"

// ErrNoBPFFS says that a path is not on a BPF file system.
var ErrNoBPFFS = errors.New("not a BPF file system")

// Dir returns where the calling thread's network namespace keeps its pins. It
// creates nothing.
func Dir(bpffs string) (string, error) {
	var mount unix.Statfs_t
	err := unix.Statfs(bpffs, &mount)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("inspect %s: %w", bpffs, err)
	}
	if err != nil || uint32(mount.Type) != unix.BPF_FS_MAGIC {
		return "", fmt.Errorf("%s is %w (run `mount -t bpf bpf %[1]s`, or set --bpffs)", bpffs, ErrNoBPFFS)
	}
	var namespace unix.Stat_t
	if err := unix.Stat("/proc/thread-self/ns/net", &namespace); err != nil {
		return "", fmt.Errorf("identify the network namespace: %w", err)
	}
	return filepath.Join(bpffs, productDir, strconv.FormatUint(namespace.Ino, 10)), nil
}

// Remove unpins everything under dir, whichever release pinned it.
func Remove(dir string) error {
	// Remove the symlink "current" first, so that a kill cannot leave it pointing at a generation with maps missing.
	err := os.Remove(filepath.Join(dir, mapsDir, currentLink))
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		err = os.RemoveAll(dir)
	}
	if err != nil {
		return fmt.Errorf("remove stored state: %w", err)
	}
	if parent := filepath.Dir(dir); filepath.Base(parent) == productDir {
		_ = unix.Rmdir(parent) // fails while another namespace has pins there
	}
	return nil
}
