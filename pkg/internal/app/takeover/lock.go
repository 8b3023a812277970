package takeover

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const (
	// ownerFile is locked by the daemon that serves the node, and describes it.
	ownerFile = "owner.lock"
	// queueFile is locked by whoever is about to change the owner.
	queueFile = "queue.lock"
)

var errLocked = errors.New("locked by another process")

// tryLock holds the lock until the file is closed or the process ends.
func tryLock(path string) (*os.File, error) {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	file := os.NewFile(uintptr(fd), path)
	if err = unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err == nil {
		return file, nil
	}
	_ = file.Close()
	if errors.Is(err, unix.EWOULDBLOCK) {
		err = errLocked
	}
	return nil, fmt.Errorf("lock %s: %w", path, err)
}

func waitForLock(ctx context.Context, path string) (*os.File, error) {
	for {
		file, err := tryLock(path)
		if !errors.Is(err, errLocked) {
			return file, err
		}
		if err := sleep(ctx); err != nil {
			return nil, fmt.Errorf("wait for another daemon's takeover: %w", err)
		}
	}
}
