package hostnet

import (
	"fmt"
	"os"
	"strings"
)

const sysctlRoot = "/proc/sys/net/"

// Sysctl returns a setting of the network namespace, by its path under /proc/sys/net.
func Sysctl(name string) (string, error) {
	value, err := os.ReadFile(sysctlRoot + name)
	return strings.TrimSpace(string(value)), err
}

// hasIPv6 reports whether the node can deliver IPv6 packets to itself.
func hasIPv6() bool {
	disabled, err := Sysctl("ipv6/conf/lo/disable_ipv6")
	return err == nil && disabled == "0"
}

// KernelHasIPv6 reports whether IPv6 is in the kernel, even if the node has turned it off on its links.
func KernelHasIPv6() bool {
	_, err := os.Stat(sysctlRoot + "ipv6/conf")
	return err == nil
}

// setSysctls writes the settings that do not have their value already.
func setSysctls(settings []setting) (changed bool, err error) {
	for _, s := range settings {
		current, err := Sysctl(s.name)
		if err == nil && current == s.value {
			continue
		}
		if err := os.WriteFile(sysctlRoot+s.name, []byte(s.value), 0); err != nil {
			return false, fmt.Errorf("set sysctl: %w (sluice needs a writable /proc/sys/net, as a privileged "+
				"container has)", err)
		}
		changed = true
	}
	return changed, nil
}
