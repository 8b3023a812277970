package rootsock_test

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/rootsock"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// asNobody runs f on a thread without privileges, which then ends.
func asNobody(f func() error) error {
	const nobody = 65534
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, nobody, nobody, nobody); errno != 0 {
			done <- errno
			return
		}
		done <- f()
	}()
	return <-done
}

func openDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/tmp", "rootsock") //nolint:usetesting // nobody must be able to reach it
	check(t, errors.Join(err, os.Chmod(dir, 0o777)))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func greet(t *testing.T, path, greeting string) rootsock.Listener {
	listener, err := rootsock.Listen("unix", path)
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			_, _ = io.WriteString(conn, greeting)
			_ = conn.Close()
		}
	}()
	return listener
}

func hear(t *testing.T, conn *net.UnixConn) string {
	check(t, conn.SetDeadline(time.Now().Add(30*time.Second)))
	text, err := io.ReadAll(conn)
	check(t, errors.Join(err, conn.Close()))
	return string(text)
}

func TestOnlyRootIsServed(t *testing.T) {
	path := filepath.Join(openDir(t), "sock")
	greet(t, path, "hello")
	var conn *net.UnixConn
	dial := func() (err error) {
		conn, err = net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
		return err
	}
	if err := asNobody(dial); !errors.Is(err, os.ErrPermission) {
		t.Errorf("nobody's dial: got %v, want a refusal", err)
	}
	check(t, errors.Join(os.Chmod(path, 0o666), asNobody(dial)))
	if text := hear(t, conn); text != "" {
		t.Errorf("with the file's mode opened, nobody heard %q", text)
	}
	check(t, dial())
	if text := hear(t, conn); text != "hello" {
		t.Errorf("root heard %q", text)
	}
}

func TestOnlyRootIsTrusted(t *testing.T) {
	path := filepath.Join(openDir(t), "sock")
	var listener *net.UnixListener
	check(t, asNobody(func() (err error) {
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: path})
		return err
	}))
	if _, err := rootsock.Dial(t.Context(), "unix", path); err == nil {
		t.Error("connected to nobody's socket")
	}
	check(t, listener.Close())
}

func TestPredecessorsCloseLeavesTheSuccessor(t *testing.T) {
	path := filepath.Join(t.TempDir(), "sock")
	old := greet(t, path, "old")
	greet(t, path, "new")
	check(t, old.Close())
	conn, err := rootsock.Dial(t.Context(), "unix", path)
	check(t, err)
	if text := hear(t, conn); text != "new" {
		t.Errorf("heard %q", text)
	}
}
