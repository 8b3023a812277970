package hostcheck

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// CheckBPFFS returns an *Unmet unless pins made under dir would outlive the daemon.
func CheckBPFFS(dir string) error {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("examine %q: %w", dir, err)
	}
	if err != nil || uint32(stat.Type) != unix.BPF_FS_MAGIC {
		return &Unmet{
			Problem: fmt.Sprintf("no bpffs is mounted at %q", dir),
			Fix: fmt.Sprintf("run `mount -t bpf bpf %s` on the node (a pod needs it as a hostPath volume), or name "+
				"one with --bpffs", dir),
		}
	}
	if stat.Flags&unix.ST_RDONLY != 0 {
		return &Unmet{Problem: fmt.Sprintf("the bpffs at %q is read-only", dir), Fix: "mount it read-write"}
	}
	if doomed, err := diesWithContainer(dir); err != nil || !doomed {
		return err
	}
	return &Unmet{
		Problem: fmt.Sprintf("the bpffs at %q is private to this container, so a restart would lose every flow", dir),
		Fix:     "mount the node's as a hostPath volume with mountPropagation: HostToContainer or Bidirectional",
	}
}

func diesWithContainer(dir string) (bool, error) {
	// If process 1 is in another mount namespace, this process is not in a container's own, as under hostPID. Assume
	// that the mount lasts.
	own, _ := os.Readlink("/proc/self/ns/mnt")
	if first, _ := os.Readlink("/proc/1/ns/mnt"); first != own {
		return false, nil
	}
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, dir, 0, unix.STATX_MNT_ID, &stat); err != nil {
		return false, fmt.Errorf("examine %q: %w", dir, err)
	}
	mountinfo, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil {
		return false, fmt.Errorf("list mounts: %w", err)
	}
	return isPrivateToPod(string(mountinfo), stat.Mnt_id), nil
}

// isPrivateToPod reports whether mountinfo is a pod's, and the mount with that id is private to it. mountinfo shows
// that a mount also exists outside only by its propagation tags, "shared:" and "master:".
func isPrivateToPod(mountinfo string, id uint64) bool {
	const rootField, firstOptionalField = 3, 6
	inPod, private := false, false
	for line := range strings.Lines(mountinfo) {
		before, _, _ := strings.Cut(line, " - ")
		fields := strings.Fields(before)
		if len(fields) < firstOptionalField {
			continue
		}
		// The kubelet gives every container its /etc/hosts.
		inPod = inPod || strings.HasSuffix(fields[rootField], "/etc-hosts")
		if fields[0] == strconv.FormatUint(id, 10) {
			private = !slices.ContainsFunc(fields[firstOptionalField:], func(tag string) bool {
				return strings.HasPrefix(tag, "shared:") || strings.HasPrefix(tag, "master:")
			})
		}
	}
	return inPod && private
}
