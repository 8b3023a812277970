package nftables

import (
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

// A rewrite takes effect on one CPU while another is in the middle of the old rules.
func TestARewriteLosesNoFirstPacket(t *testing.T) {
	eachFamily(t, func(r *rig) {
		r.tagArrivals(EndpointTag | remoteEndpoint)
		// Since conntrack forgets a dropped packet, each datagram is the first of a flow.
		nft(r, r.node, `table inet judge {
			chain before { type filter hook prerouting priority raw; udp dport 80 counter; }
			chain after { type filter hook forward priority filter; udp dport 8080 counter drop; }; }`)
		conn, err := r.dial(r.outside, "udp", r.clusterIP, 0, patience)
		must(r, err)
		var done atomic.Bool
		var sending sync.WaitGroup
		sending.Go(func() {
			for !done.Load() {
				_, _ = conn.Write([]byte("first"))
			}
		})
		for i := 0; i < 40 && err == nil; i++ {
			r.table.inStep = false
			err = r.table.Commit()
		}
		done.Store(true)
		sending.Wait()
		must(r, err)
		counts := regexp.MustCompile(`packets (\d+)`).FindAllStringSubmatch(nft(r, r.node, "list table inet judge"), -1)
		if arrived, translated := counts[0][1], counts[1][1]; arrived == "0" || translated != arrived {
			r.Errorf("%s first packets arrived, and %s were translated", arrived, translated)
		}
	})
}

// While no daemon runs, nothing undoes what others do to the table.
func TestASuccessorRewritesATableInAnyState(t *testing.T) {
	for change, inPlace := range map[string]bool{
		"list tables": true,
		"chain inet sluice prerouting { policy drop; }":                                                     true,
		"add chain inet sluice old { type filter hook forward priority 0; }; add rule inet sluice old drop": true,
		"add set inet sluice choices" + otherSuffix + " { type ipv4_addr; }":                                false,
		"flush table inet sluice; delete chain inet sluice output; add chain inet sluice output":            false,
		"add table inet sluice { flags dormant; }":                                                          false,
	} {
		ns := namespace(t, "node")
		first, successor := openIn(t, ns), openIn(t, ns)
		must(t, first.Commit())
		want := nft(t, ns, "list table inet sluice")
		nft(t, ns, change)
		must(t, successor.Commit())
		got := nft(t, ns, "list table inet sluice")
		if inPlace && !strings.Contains(got, "choices"+otherSuffix) {
			t.Errorf("after %q, the table was deleted and made anew", change)
		}
		if got = regexp.MustCompile(otherSuffix+`\b`).ReplaceAllString(got, ""); got != want {
			t.Errorf("after %q, the table is\n%s", change, got)
		}
	}
}
