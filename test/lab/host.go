package lab

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

// Host is anything with a network stack: a node, a pod or another machine.
type Host struct {
	*netlab.Namespace
	Addresses

	lab *Lab
	// nodeName is the node that the host is or runs on, or empty.
	nodeName string
	// pod is nil unless the host is one.
	pod *corev1.ObjectReference
}

func (l *Lab) newHost(t TB, name string, addresses Addresses) *Host {
	t.Helper()
	ns, err := netlab.New(name)
	Must(t, err)
	t.Cleanup(ns.Close)
	// Tests provoke errors far faster than the kernel would report them.
	Must(t, ns.SetSysctls("net.ipv4.icmp_ratemask=0", "net.ipv6.icmp.ratemask=\n"))
	return &Host{Namespace: ns, Addresses: addresses, lab: l}
}

func (h *Host) setGateway(t TB, gateway Addresses) {
	t.Helper()
	for _, family := range Families {
		Must(t, h.SetRoutes(netlab.Route{To: netlab.Everywhere(h.IP(family)), Via: gateway.IP(family), Link: Uplink}))
	}
}

func (h *Host) setBridgeNetfilter(t TB, on bool) {
	t.Helper()
	value := map[bool]string{false: "0", true: "1"}[on]
	err := h.SetSysctls("net.bridge.bridge-nf-call-iptables="+value, "net.bridge.bridge-nf-call-ip6tables="+value)
	if errors.Is(err, fs.ErrNotExist) {
		if on {
			t.Fatalf("%v (run modprobe br_netfilter)", err)
		}
		return
	}
	Must(t, err)
}

// Nft loads nftables rules with the nft program.
func (h *Host) Nft(t TB, rules string) {
	t.Helper()
	if result := h.TryExec(t, strings.NewReader(rules), "nft", "-f", "-"); result.Code != 0 {
		t.Fatalf("nft on %s: %s", h.Name(), result)
	}
}

// Silence makes the host discard all that reaches it, as a dead machine does,
// until t ends or SetSilent(false) is called.
func (h *Host) Silence(t TB) {
	t.Helper()
	Must(t, h.SetSilent(true))
	t.Cleanup(func() { _ = h.SetSilent(false) })
}

// TCPCounter returns one of the kernel's extended counters, such as TCPSynRetrans.
func (h *Host) TCPCounter(t TB, name string) int {
	t.Helper()
	var text []byte
	Must(t, h.Do(func() (err error) {
		text, err = os.ReadFile("/proc/thread-self/net/netstat")
		return err
	}))
	lines := strings.Split(string(text), "\n")
	column := slices.Index(strings.Fields(lines[0]), name)
	if column < 0 {
		t.Fatalf("the kernel has no counter %s", name)
	}
	count, err := strconv.Atoi(strings.Fields(lines[1])[column])
	Must(t, err)
	return count
}

// SpreadOverCPUs makes what arrives on the host's present links wait in the queue of any CPU, as it does behind
// a real NIC. Otherwise a packet goes all its way within the system call that sent it, and most races never occur.
func (h *Host) SpreadOverCPUs(t TB) {
	t.Helper()
	h.Exec(t, "unshare", "--mount", "sh", "-ec", `mount -t sysfs sysfs /sys
		for queue in /sys/class/net/*/queues/rx-*; do cat /sys/devices/system/cpu/cpu0/topology/package_cpus >$queue/rps_cpus; done`)
}
