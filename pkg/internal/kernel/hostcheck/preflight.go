// Package hostcheck examines the node and changes nothing: whether sluice can run
// there, and what other software has set up.
package hostcheck

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// Unmet is a requirement that the node does not meet.
type Unmet struct {
	Problem, Fix string
}

func (u *Unmet) Error() string { return u.Problem + ": " + u.Fix }

// Preflight returns the first reason why sluice cannot run here, as an *Unmet.
// It changes nothing, but the kernel may load modules to answer it.
func Preflight(bpffs string) error {
	if err := CheckPrivileges(); err != nil {
		return err
	}
	if err := CheckKernel(); err != nil {
		return err
	}
	return CheckBPFFS(bpffs)
}

// CheckPrivileges returns an *Unmet that names the capabilities the process lacks.
func CheckPrivileges() error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("read capabilities: %w", err)
	}
	return checkCapabilities(uint64(sets[1].Effective)<<32 | uint64(sets[0].Effective))
}

const privilegeFix = "run sluice as root on the node, or in a privileged container"

func checkCapabilities(effective uint64) error {
	var missing []string
	for _, need := range []struct {
		name string
		bit  int
	}{
		{"CAP_NET_ADMIN", unix.CAP_NET_ADMIN},
		{"CAP_NET_RAW", unix.CAP_NET_RAW},
		// The relay's network namespace takes this, and it includes CAP_BPF and CAP_PERFMON.
		{"CAP_SYS_ADMIN", unix.CAP_SYS_ADMIN},
	} {
		if effective&(1<<need.bit) == 0 {
			missing = append(missing, need.name)
		}
	}
	if len(missing) > 0 {
		return &Unmet{Problem: "the process lacks " + strings.Join(missing, ", "), Fix: privilegeFix}
	}
	return nil
}
