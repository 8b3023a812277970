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

// HasIPv6 reports whether the node can deliver IPv6 packets to itself.
func HasIPv6() bool {
	disabled, err := Sysctl("ipv6/conf/lo/disable_ipv6")
	return err == nil && disabled == "0"
}

// setSysctl writes a setting unless it has the value already.
func setSysctl(name, value string) (changed bool, err error) {
	if current, err := Sysctl(name); err == nil && current == value {
		return false, nil
	}
	if err := os.WriteFile(sysctlRoot+name, []byte(value), 0); err != nil {
		return false, fmt.Errorf("set sysctl: %w (sluice needs a writable /proc/sys/net, as a privileged container has)", err)
	}
	return true, nil
}
