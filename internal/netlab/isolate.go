package netlab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// isolatedVariable holds the id of the process that made the private
// namespaces. Its descendants inherit both the variable and the namespaces.
const isolatedVariable = "SLUICE_ISOLATED_BY"

// Isolated reports whether the process runs under Isolate.
func Isolated() bool { return os.Getenv(isolatedVariable) != "" }

// Main runs a package's tests under Isolate:
//
//	func TestMain(m *testing.M) { netlab.Main(m) }
func Main(m interface{ Run() int }) {
	if err := Isolate(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// Isolate starts the program afresh in network and mount namespaces of its own,
// where it has only loopback and its mounts reach nobody else. In that copy
// Isolate returns nil. The original passes signals on, waits, removes the copy's
// temporary directory and exits with its status; it returns only with an error.
func Isolate() error {
	if Isolated() {
		return raiseLoopback()
	}
	status, err := runIsolated()
	if err != nil {
		return fmt.Errorf("enter private namespaces: %w", explainPrivilege(err))
	}
	os.Exit(status)
	return nil
}

func runIsolated() (int, error) {
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	temp, err := os.MkdirTemp("", "sluice")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(temp)

	cmd := &exec.Cmd{
		Path: self, Args: os.Args,
		Env:   append(os.Environ(), isolatedVariable+"="+strconv.Itoa(os.Getpid()), "TMPDIR="+temp),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		// Go makes every mount private when it unshares the mount namespace.
		SysProcAttr: &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL},
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	defer signal.Stop(signals)

	runtime.LockOSThread() // the death signal follows the thread that forked
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	go func() {
		for received := range signals {
			_ = cmd.Process.Signal(received)
		}
	}()
	return exitStatus(cmd.Wait())
}

// exitStatus turns the result of Wait into a status as a shell would.
func exitStatus(err error) (int, error) {
	exit, ok := errors.AsType[*exec.ExitError](err)
	if !ok {
		return 0, err
	}
	if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return exit.ExitCode(), nil
}

func raiseLoopback() error {
	lo, err := netlink.LinkByName("lo")
	if err == nil {
		err = netlink.LinkSetUp(lo)
	}
	if err != nil {
		return fmt.Errorf("bring loopback up: %w", err)
	}
	return nil
}

// MountBPF makes dir and mounts an empty bpffs on it. It works only under
// Isolate, where the mount and all that is pinned on it go with the process.
func MountBPF(dir string) (unmount func(), err error) {
	if !Isolated() {
		return nil, fmt.Errorf("mount bpffs on %s: not in a private mount namespace (call netlab.Main or "+
			"netlab.Isolate first)", dir)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if err := unix.Mount("bpf", dir, "bpf", 0, "mode=0700"); err != nil {
		return nil, fmt.Errorf("mount bpffs on %s: %w", dir, err)
	}
	return func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }, nil
}
