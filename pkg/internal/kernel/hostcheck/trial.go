package hostcheck

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

// TrySetup makes a network namespace, and in it a veth pair and sluice's nftables table, and then lets it
// all go. Only such a trial shows whether the kernel has, or can load, each module that these need.
//
// Preflight does not call it, because the daemon is about to make the real ones and would report the same errors.
func TrySetup() error {
	return inNewNamespace(func() error {
		if err := tryVeth(); err != nil {
			return err
		}
		return tryTable()
	})
}

func tryVeth() error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = "trial"
	err := netlink.LinkAdd(&netlink.Veth{LinkAttrs: attrs, PeerName: "peer"})
	if errors.Is(err, unix.EOPNOTSUPP) {
		return &Unmet{Problem: "the kernel lacks veth links (CONFIG_VETH)", Fix: "run `modprobe veth`"}
	}
	if err != nil {
		return fmt.Errorf("add a veth pair: %w", err)
	}
	return nil
}

func tryTable() error {
	table, err := nftables.Open(slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	defer table.Close()
	err = table.Commit()
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) { // The error names the modules.
		return &Unmet{Problem: err.Error(), Fix: "load them with modprobe, or " + kernelFix}
	}
	return err
}

// inNewNamespace calls f on a thread in a new network namespace. The thread stays locked, so Go ends it afterwards.
func inNewNamespace(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		// The main thread must not change namespace: Go cannot end it, and /proc/self shows its namespace. Keep it
		// locked and recurse, which forces the next goroutine onto another thread.
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			done <- inNewNamespace(f)
			return
		}
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			done <- namespaceRefused(err)
			return
		}
		done <- f()
	}()
	return <-done
}

func namespaceRefused(err error) error {
	unmet := &Unmet{Problem: "the process cannot make a network namespace (" + err.Error() + ")", Fix: privilegeFix}
	if errors.Is(err, unix.ENOSPC) {
		unmet.Fix = "raise the sysctl user.max_net_namespaces"
	}
	return unmet
}
