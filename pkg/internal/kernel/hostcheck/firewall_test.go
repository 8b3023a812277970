package hostcheck

import (
	"fmt"
	"strings"
	"testing"
)

func TestConntrackZones(t *testing.T) {
	n := newNode(t)
	n.apply(`table inet wall {
		chain sets { type filter hook prerouting priority raw; ct zone set 5; }
		chain one-way { type filter hook output priority raw; ct original zone set meta mark map { 1 : 2 }; }
		chain marks { type filter hook forward priority 0; ct mark set 17; }
	}`)
	expectChains(t, "nft", inside(n, ReadFirewall).Zones, "inet wall one-way", "inet wall sets")

	for program, prefix := range iptablesPrograms {
		n := newNode(t)
		n.apply(program+" -t raw -A OUTPUT -j CT --notrack", program+" -t raw -A PREROUTING -j CT --ctevents new")
		expectChains(t, program+" without zones", inside(n, ReadFirewall).Zones)
		n.apply(program+" -t raw -A OUTPUT -j CT --zone 5", program+" -t raw -A PREROUTING -j CT --zone-orig mark")
		expectChains(t, program, inside(n, ReadFirewall).Zones, prefix+" raw OUTPUT", prefix+" raw PREROUTING")
	}
}

func TestThePriorityCountsOnlyWhereTheTagTravels(t *testing.T) {
	for _, test := range []struct {
		family, base string
		early        bool
	}{
		{"inet", "filter hook prerouting priority raw", true},
		{"ip", "route hook output priority mangle", true},
		{"ip6", "filter hook prerouting priority -100", true},
		{"ip", "nat hook prerouting priority -110", true},
		{"inet", "filter hook ingress device lo priority 0", true},
		{"netdev", "filter hook ingress device lo priority 0", true},
		{"bridge", "filter hook prerouting priority 0", true},
		{"ip", "nat hook prerouting priority -100", false},
		{"inet", "filter hook output priority -99", false},
		{"inet", "filter hook forward priority mangle", false},
		{"inet", "filter hook postrouting priority mangle", false},
		{"netdev", "filter hook egress device lo priority -500", false},
	} {
		n := newNode(t)
		n.apply(fmt.Sprintf("table %s wall { chain base { type %s; meta priority set 0x10002; }; }", test.family,
			test.base))
		var want []string
		if test.early {
			want = []string{test.family + " wall base"}
		}
		expectChains(t, test.family+" "+test.base, inside(n, ReadFirewall).Priority, want...)
	}
}

func TestThePriorityIsFollowedThroughJumps(t *testing.T) {
	n := newNode(t)
	n.apply(`table inet wall {
		chain by-goto { meta priority 0x10002 drop; }
		chain by-map { meta priority set 0x10002; }
		chain by-named-map { meta priority set 0x10002; }
		chain late { meta priority set 0x10002; }
		chain unused { meta priority set 0x10002; }
		map ports { type inet_service : verdict; elements = { 80 : jump by-named-map, 81 : drop }; }
		chain middle { tcp dport vmap @ports; meta mark vmap { 1 : jump by-map }; goto by-goto; }
		chain pre { type filter hook prerouting priority mangle; jump middle; }
		chain post { type filter hook postrouting priority mangle; jump late; }
	}`)
	expectChains(t, "nft", inside(n, ReadFirewall).Priority, "inet wall by-goto", "inet wall by-map",
		"inet wall by-named-map")

	for program, prefix := range iptablesPrograms {
		n := newNode(t)
		n.run(program+"-restore", `*mangle
:early - [0:0]
:late - [0:0]
-A OUTPUT -j early
-A POSTROUTING -j late
-A early -p udp -j RETURN
-A early -j CLASSIFY --set-class 1:2
-A late -j CLASSIFY --set-class 1:2
COMMIT
*filter
-A OUTPUT -j CLASSIFY --set-class 1:2
COMMIT
`)
		expectChains(t, program, inside(n, ReadFirewall).Priority, prefix+" mangle early")
	}
}

func TestRulesThatMustSeeEachForwardedPacket(t *testing.T) {
	n := newNode(t)
	n.apply(`table inet wall {
		quota monthly { over 1 mbytes; }
		set sources { type ipv4_addr; flags dynamic; }
		chain rate { limit rate over 10 mbytes/second drop; }
		chain logged { limit rate over 5/second log drop; }
		chain named { quota name monthly drop; }
		chain meters { add @sources { ip saddr limit rate over 5/second } drop; }
		chain amount { ct bytes > 1000000 meta mark set 1; }
		chain reads { @ih,0,8 0x16 drop; }
		chain logs { limit rate 5/second log; tcp dport 22 drop; }
		chain pass { type filter hook forward priority 0; jump rate; jump logged; jump named; jump meters; jump logs; }
		chain pre { type filter hook prerouting priority 0; jump amount; jump reads; }
		chain in { type filter hook input priority 0; limit rate over 5/second drop; }
		chain first { type nat hook prerouting priority 0; limit rate over 5/second drop; }
	}`)
	expectChains(t, "nft", inside(n, ReadFirewall).Meters, "inet wall amount", "inet wall logged", "inet wall meters",
		"inet wall named", "inet wall rate", "inet wall reads")

	for program, prefix := range iptablesPrograms {
		n := newNode(t)
		n.apply(program+" -A INPUT -m limit -j ACCEPT", program+" -A FORWARD -m limit -j LOG",
			program+" -t nat -A PREROUTING -m limit -j RETURN")
		expectChains(t, program+" with harmless limits", inside(n, ReadFirewall).Meters)
		n.apply(program+" -N rate", program+" -A FORWARD -j rate", program+" -A rate -m limit -j ACCEPT",
			program+" -t raw -A PREROUTING -m string --algo bm --string secret -j DROP")
		expectChains(t, program, inside(n, ReadFirewall).Meters, prefix+" filter rate", prefix+" raw PREROUTING")
	}
}

func TestChainsThatDropForwardedPackets(t *testing.T) {
	n := newNode(t)
	n.apply(`table inet wall {
		chain in { type filter hook input priority 0; policy drop; }
		chain out { type filter hook output priority 0; policy drop; }
		chain closed { type filter hook forward priority 0; policy drop; }
		chain open { type filter hook forward priority 1; ct state invalid drop; }
	}`)
	expectChains(t, "nft", inside(n, ReadFirewall).DropForwarded, "inet wall closed")

	for program, prefix := range iptablesPrograms {
		n := newNode(t)
		n.apply(program+" -P INPUT DROP", program+" -P OUTPUT DROP", program+" -A FORWARD -p udp -j DROP")
		expectChains(t, program+" with an open policy", inside(n, ReadFirewall).DropForwarded)
		n.apply(program + " -P FORWARD DROP")
		expectChains(t, program, inside(n, ReadFirewall).DropForwarded, prefix+" filter FORWARD")
	}
}

func TestKubeProxysChainCountsOnceItHasARule(t *testing.T) {
	for program := range iptablesPrograms {
		n := newNode(t)
		n.apply(program+" -t nat -N KUBE-SERVICES", program+" -t nat -N LATER", program+" -t nat -A LATER")
		if found := inside(n, KubeProxyRules); len(found) != 0 {
			t.Errorf("%s: an empty chain gave %v", program, found)
		}
		n.apply(program + " -t nat -A KUBE-SERVICES")
		backend := strings.Replace(program, "6", "", 1)
		for range 2 { // The second answer comes from the table's summary.
			if found := inside(n, KubeProxyRules); len(found) != 1 || !strings.HasPrefix(found[0], backend) {
				t.Errorf("%s: a chain with a rule gave %v", program, found)
			}
		}
		n.apply(program + " -t nat -F KUBE-SERVICES")
		if found := inside(n, KubeProxyRules); len(found) != 0 {
			t.Errorf("%s: a flushed chain gave %v", program, found)
		}
	}
}
