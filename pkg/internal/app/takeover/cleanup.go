package takeover

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
)

// ErrRunning refuses a clean-up beside a live daemon.
var ErrRunning = errors.New("a daemon is running (stop it first)")

// Cleanup runs remove while no daemon serves this network namespace, and keeps
// one from starting meanwhile. It then removes this package's files, and the
// state directory if that leaves it empty.
func Cleanup(stateDir string, log *slog.Logger, remove func() error) error {
	for _, name := range []string{queueFile, ownerFile} {
		lock, err := tryLock(filepath.Join(stateDir, name))
		switch {
		case errors.Is(err, errLocked):
			return fmt.Errorf("%s is in use: %w", stateDir, ErrRunning)
		case err == nil:
			defer func() { _ = lock.Close() }()
		case !errors.Is(err, fs.ErrNotExist):
			return err
		}
	}
	guard, err := claimNamespace(log)
	if other, ok := errors.AsType[*otherDaemonError](err); ok {
		return fmt.Errorf("%s is in use: %w", other.stateDir, ErrRunning)
	}
	if err != nil {
		return err
	}
	if guard != nil {
		defer func() { _ = guard.Close() }()
		go announce(guard, stateDir)
	}
	if err := remove(); err != nil {
		return err
	}
	for _, name := range []string{socketFile, socketFile + ".new", instancesFile, instancesFile + ".new", ownerFile,
		queueFile} {
		if err := os.Remove(filepath.Join(stateDir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	_ = os.Remove(stateDir) // it may be a mount point, or hold someone else's files
	return nil
}
