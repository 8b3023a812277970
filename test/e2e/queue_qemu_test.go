//go:build qemu

package e2e

import (
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/florianl/go-nfqueue/v2"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/internal/each"
	"github.com/sluice-proxy/sluice/test/lab"
)

// queueNewFlows imitates kube-network-policies, which judges each new flow in user space, just ahead of masquerading.
const queueNewFlows = `table inet queueing { chain postrouting {
	type filter hook postrouting priority 95
	meta l4proto icmpv6 accept
	ct state established,related accept
	queue num 100
}; }`

// judgeInUserSpace drops the flows to one host, and returns the count of the packets that it has accepted.
func judgeInUserSpace(t *testing.T, node *lab.Node, forbidden lab.Addresses) *atomic.Int32 {
	var queue *nfqueue.Nfqueue
	lab.Must(t, node.Do(func() (err error) {
		queue, err = nfqueue.Open(&nfqueue.Config{
			NfQueue: 100, MaxPacketLen: 128, MaxQueueLen: 1024, Copymode: nfqueue.NfQnlCopyPacket, Flags: nfqueue.NfQaCfgFlagGSO,
		})
		return err
	}))
	t.Cleanup(func() { _ = queue.Close() })
	accepted := new(atomic.Int32)
	judge := func(packet nfqueue.Attribute) int {
		verdict := nfqueue.NfDrop
		if to := destinationOf(packet); to != forbidden.IPv4 && to != forbidden.IPv6 {
			verdict = nfqueue.NfAccept
			accepted.Add(1)
		}
		_ = queue.SetVerdict(*packet.PacketID, verdict) // a packet without a verdict fails its path
		return 0
	}
	lab.Must(t, queue.RegisterWithErrorFunc(t.Context(), judge, func(error) (stop int) { return 1 }))
	node.Nft(t, queueNewFlows)
	return accepted
}

func destinationOf(packet nfqueue.Attribute) netip.Addr {
	header := *packet.Payload
	if *packet.HwProtocol == unix.ETH_P_IP {
		return netip.AddrFrom4([4]byte(header[16:]))
	}
	return netip.AddrFrom16([16]byte(header[24:]))
}

func TestAnEngineThatQueuesNewFlows(t *testing.T) {
	f := newFabric(t, lab.Options{})
	forbidden := f.Node2.AddPod(t, "forbidden").Serve(t, 8080)
	accepted := judgeInUserSpace(t, f.Node1, forbidden.Host.Addresses)
	f.expectEveryPathWorks(t)
	if accepted.Load() == 0 {
		t.Error("no flow was queued")
	}
	for _, lane := range each.Lanes {
		service := f.Service("forbidden-"+lane, forbidden).WithLane(lane)
		f.Apply(t, service)
		f.Settle(t)
		eachKind(func(protocol lab.Protocol, family lab.Family) {
			expectOutcome(t, f.local.Host, protocol, service.ClusterIP(family), lab.Dropped)
			f.Node2.Ask(t, protocol, forbidden.Host.At(family, 8080))
		})
	}
}
