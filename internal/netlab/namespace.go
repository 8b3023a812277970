package netlab

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// Namespace is an anonymous network namespace. It is safe for concurrent use.
type Namespace struct {
	name    string
	file    *os.File
	netlink *netlink.Handle
}

// New makes a namespace with loopback up and nothing else. The name appears
// only in errors.
func New(name string) (*Namespace, error) {
	ns := &Namespace{name: name}
	err := onBorrowedThread(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return explainPrivilege(err)
		}
		if ns.file, err = os.Open(threadNamespace); err != nil {
			return err
		}
		ns.netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	})
	if err == nil {
		err = ns.prepare()
	}
	if err != nil {
		ns.Close()
		return nil, fmt.Errorf("make network namespace %s: %w", name, err)
	}
	return ns, nil
}

// prepare undoes the IPv4 settings that a namespace inherits from the machine,
// and makes IPv6 addresses usable at once.
func (ns *Namespace) prepare() error {
	settings := []string{"net.ipv4.ip_forward=0"}
	for _, scope := range []string{"all", "default", "lo"} {
		for _, name := range []string{"rp_filter", "route_localnet", "src_valid_mark", "accept_local", "arp_ignore"} {
			settings = append(settings, "net.ipv4.conf."+scope+"."+name+"=0")
		}
		for _, name := range []string{"accept_dad", "accept_ra", "disable_ipv6"} {
			settings = append(settings, "net.ipv6.conf."+scope+"."+name+"=0")
		}
	}
	if err := ns.SetSysctls(settings...); err != nil {
		return err
	}
	return ns.SetUp("lo", true)
}

// Close lets go of the namespace. The kernel removes it, with its links, once
// its last socket and process have gone.
func (ns *Namespace) Close() {
	if ns.netlink != nil {
		ns.netlink.Close()
	}
	if ns.file != nil {
		_ = ns.file.Close()
	}
}

// Name returns the name given to New.
func (ns *Namespace) Name() string { return ns.name }

// FD returns the descriptor that holds the namespace. It is valid until Close.
func (ns *Namespace) FD() int { return int(ns.file.Fd()) }

// Path names the namespace for other programs, as in nsenter --net=PATH.
func (ns *Namespace) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.FD()) }

// Netlink returns a route-netlink connection to the namespace.
func (ns *Namespace) Netlink() *netlink.Handle { return ns.netlink }

// Do calls f inside the namespace. Sockets that f opens stay there for life,
// but goroutines that it starts run outside.
func (ns *Namespace) Do(f func() error) error {
	return onBorrowedThread(func() error {
		if err := unix.Setns(ns.FD(), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter network namespace %s: %w", ns.name, err)
		}
		return f()
	})
}

// onBorrowedThread calls f, which may change its thread's network namespace,
// and puts the thread back afterwards.
func onBorrowedThread(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := unix.Open(threadNamespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", threadNamespace, err)
	}
	defer unix.Close(home)
	defer func() {
		// EPERM is harmless: a thread that lacks the privilege to return could not have left either.
		if err := unix.Setns(home, unix.CLONE_NEWNET); err != nil && !errors.Is(err, unix.EPERM) {
			panic(fmt.Sprintf("netlab: a thread is stranded in another network namespace: %v", err))
		}
	}()
	return f()
}

// SetSysctls writes settings such as "net.ipv4.ip_forward=1". It takes only
// those under net, since the others belong to the whole machine.
func (ns *Namespace) SetSysctls(settings ...string) error {
	return ns.Do(func() error {
		for _, setting := range settings {
			name, value, ok := strings.Cut(setting, "=")
			if !ok || !strings.HasPrefix(name, "net.") {
				return fmt.Errorf("set sysctl %q in %s: want net.NAME=VALUE", setting, ns.name)
			}
			if err := os.WriteFile(sysctlPath(name), []byte(value), 0); err != nil {
				return fmt.Errorf("set sysctl %s in %s: %w", setting, ns.name, err)
			}
		}
		return nil
	})
}

// Sysctl reads a setting such as "net.ipv4.ip_forward".
func (ns *Namespace) Sysctl(name string) (string, error) {
	var value []byte
	err := ns.Do(func() (err error) {
		value, err = os.ReadFile(sysctlPath(name))
		return err
	})
	if err != nil {
		return "", fmt.Errorf("read sysctl %s in %s: %w", name, ns.name, err)
	}
	return strings.TrimSpace(string(value)), nil
}

func sysctlPath(name string) string { return "/proc/sys/" + strings.ReplaceAll(name, ".", "/") }

func explainPrivilege(err error) error {
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w (run as root)", err)
	}
	return err
}

// Open joins a namespace that another program made, and changes nothing in it.
func Open(name, path string) (*Namespace, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	ns := &Namespace{name: name, file: file}
	if err := ns.Do(func() (err error) {
		ns.netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	}); err != nil {
		ns.Close()
		return nil, fmt.Errorf("open network namespace %s: %w", name, err)
	}
	return ns, nil
}
