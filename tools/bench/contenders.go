package main

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/sluice-proxy/sluice/test/lab"
)

const (
	noProxy      = "no proxy"
	nftables     = "kube-proxy nftables"
	legacy       = "kube-proxy iptables-legacy"
	haproxy      = "HAProxy"
	sluice       = "sluice"
	sluiceInGo   = "sluice --handoff=false"
	sluiceRelay  = "sluice relay"
	sluiceDirect = "sluice direct"
)

// contender is a way to get from the client's pod to the server's.
type contender struct {
	name string
	// mode is set for kube-proxy, and flags for sluice.
	mode  lab.KubeProxyMode
	flags []string
	// These name the carrier that must move the bytes of a lasting flow, and of many short ones.
	lasting, short string
	// rival is true of the second build of sluice.
	rival bool
}

var contenders = []contender{
	{name: noProxy},
	{name: nftables, mode: lab.NFTables},
	{name: sluice, flags: []string{"--default-lane=auto"}, lasting: "handoff", short: "direct"},
	{name: sluiceDirect, flags: []string{"--default-lane=direct"}, lasting: "direct", short: "direct"},
	{name: sluiceRelay, flags: []string{"--default-lane=relay"}, lasting: "handoff", short: "relay"},
	// The same contender twice shows how much of any difference is noise.
	{name: nftables + ", again", mode: lab.NFTables},
	{name: "kube-proxy iptables", mode: lab.IPTables},
	{name: legacy, mode: lab.IPTablesLegacy},
	{name: haproxy},
	{name: sluiceInGo, flags: []string{"--default-lane=relay", "--handoff=false"}, lasting: "relay", short: "relay"},
}

// choose goes by the flags.
func choose(all []contender) (chosen []contender) {
	for _, c := range all {
		if !only.MatchString(c.name) {
			continue
		}
		chosen = append(chosen, c)
		c.rival = true
		if rivalPath != "" && (c.name == sluice || c.name == sluiceDirect) {
			chosen = append(chosen, c)
		}
	}
	return chosen
}

func (c contender) title() string {
	if c.rival {
		return c.name + ", " + rivalName
	}
	return c.name
}

func (c contender) servesServices() bool { return c.mode != "" || c.flags != nil }

func (c contender) command() string {
	switch {
	case c.mode != "":
		return "kube-proxy --proxy-mode=" + string(c.mode)
	case c.flags != nil:
		return "sluice run " + strings.Join(c.flags, " ")
	case c.name == haproxy:
		return "haproxy, in TCP mode with splice-auto"
	}
	return "none: the client dials the server's pod"
}

// start returns nil where there is no process.
func (c contender) start(t lab.TB, a *arena, node *lab.Node) *lab.Process {
	switch {
	case c.mode != "":
		return node.StartKubeProxy(t, c.mode)
	case c.flags != nil:
		binary := lab.Binary(t)
		if c.rival {
			binary = rivalPath
		}
		// StartSluice would change a default to suit tests.
		daemon := &lab.Sluice{Process: node.Spawn(t, binary, node.SluiceArgs(c.flags...)...), Node: node}
		daemon.AwaitReady(t)
		return daemon.Process
	case c.name != haproxy:
		return nil
	}
	config := "global\nmaxconn 5000\ndefaults\nmode tcp\noption splice-auto\ntimeout client 1m\ntimeout server " +
		"1m\ntimeout connect 5s\n"
	for _, port := range []int{httpPort, iperfPort, echoPort} {
		config += fmt.Sprintf("listen to%[1]d\nbind :%[1]d\nserver only %s\n", port, a.server.At(lab.IPv4, port))
	}
	return node.Spawn(t, "haproxy", "-f", a.WriteFile(t, "proxy.cfg", config))
}

// entrant is a contender at work in its arena.
type entrant struct {
	contender
	*arena
	proxy      *lab.Process
	nameServer netip.Addr
}

// enter starts an API server only for kube-proxy, which has no other source, and then keeps it off the CPUs.
func (c contender) enter(t lab.TB, way path) *entrant {
	e := &entrant{contender: c, arena: newArena(t, way, c.mode != "")}
	e.proxy = c.start(t, e.arena, e.Node1)
	if way.acrossNodes {
		c.start(t, e.arena, e.Node2)
	}
	e.client.Await(t, lab.TCP, e.address(echoPort))
	if e.API != nil {
		e.API.Freeze(t)
		e.API.Etcd.Freeze(t)
	}
	return e
}

// address is where the client finds one of the server's ports.
func (e *entrant) address(port int) netip.AddrPort {
	switch {
	case e.path.fromOutside:
		return e.services[port].NodePort(e.Node1.IP(e.path.family))
	case e.servesServices():
		return e.services[port].ClusterIP(e.path.family)
	case e.name == haproxy:
		return e.Node1.At(lab.IPv4, port)
	}
	return e.server.At(lab.IPv4, port)
}
