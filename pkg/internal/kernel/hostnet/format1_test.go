package hostnet

import (
	"testing"

	"github.com/cilium/ebpf/link"
	"github.com/google/go-cmp/cmp"
)

// format1Parts each add one kind of thing that format 1 made on a node.
var format1Parts = map[string]func(*rig){
	"link":       func(r *rig) { r.node.ip("link add sluice0 type veth peer name sluice1") },
	"IPv4 rule":  func(r *rig) { r.node.ip("-4 rule add priority 9 fwmark 0x1000/0x1000 table 500 protocol 115") },
	"IPv6 rule":  func(r *rig) { r.node.ip("-6 rule add priority 9 fwmark 0x1000/0x1000 table 500 protocol 115") },
	"IPv4 route": func(r *rig) { r.node.ip("-4 route add local default dev lo table 500 protocol 115") },
	"IPv6 route": func(r *rig) { r.node.ip("-6 route add local default dev lo table 500 protocol 115") },
	"lookup": func(r *rig) {
		attached, err := link.AttachNetNs(r.node.FD(), r.programs.Lookup)
		must(r.t, err)
		defer attached.Close()
		must(r.t, pin(attached, pinsIn(r.pinDir).path(format1LookupPin)))
	},
}

func (r *rig) hasFormat1() (present bool) {
	r.t.Helper()
	r.do(func() (err error) {
		present, err = Format1Present(r.pinDir)
		return err
	})
	return present
}

func TestEachPartOfFormat1StaysUntilItIsRemoved(t *testing.T) {
	for name, add := range format1Parts {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			// These must stay: another program's rule and route in the same table, and the nftables table's marker.
			r.node.ip(
				"rule add priority 9 fwmark 0x2000 table 500",
				"route add 198.51.100.0/24 dev eth0 table 500",
				"route add broadcast 127.255.255.253 dev lo table local protocol 115",
			)
			before := r.node.routing()
			if r.hasFormat1() {
				t.Fatal("format 1 is found on a node that never had it")
			}
			add(r)
			h := r.attach()
			r.pass(h, changes{all: true})
			if !r.hasFormat1() {
				t.Fatal("it is not found once a Host is attached")
			}
			for range 2 {
				r.do(h.RemoveFormat1)
			}
			if r.hasFormat1() {
				t.Error("it is found after its removal")
			}
			if diff := cmp.Diff(before, r.node.routing()); diff != "" {
				t.Errorf("the node's routing has changed:\n%s", diff)
			}
			r.expectLookups(1)
			r.expectJoined(h, r.relay)
		})
	}
}

func TestALinkThatOnlyHasFormat1sNameStays(t *testing.T) {
	r := newRig(t)
	r.node.ip("link add sluice0 type bridge")
	r.do(r.attach().RemoveFormat1)
	if _, err := r.node.Link(format1Link); err != nil || r.hasFormat1() {
		t.Errorf("the bridge was taken for format 1's link: %v", err)
	}
}

func TestNodeClientsGetTheirRouteWhenFormat1sGoes(t *testing.T) {
	r := newRig(t)
	r.node.ip(
		"link add sluice0 up type veth peer name sluice1",
		"link set sluice1 up",
		"route add 10.96.0.0/16 dev sluice0 src 192.0.2.2 table 501 protocol 115",
		"rule add priority 32768 table 501 protocol 115",
	)
	h := r.attach()
	r.apply(h, serviceRanges)
	r.expectRoutes(rangeRoute6)
	r.expectAttached("eth0")

	r.do(h.RemoveFormat1)
	r.expectRoutes(rangeRoute4, rangeRoute6)
	if !r.canConnect("10.96.0.10:80") {
		t.Error("connect() finds no route to a cluster IP")
	}
}
