package e2e

import (
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"github.com/sluice-proxy/sluice/test/internal/expect"
	"github.com/sluice-proxy/sluice/test/lab"
)

// attachCounter puts a tc program on a link of the node, and returns a way to read how many bytes it has seen.
func attachCounter(t *testing.T, node *lab.Node, name, linkName string, hook ebpf.AttachType) func() uint64 {
	t.Helper()
	total, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	lab.Must(t, err)
	t.Cleanup(func() { _ = total.Close() })
	const lengthOffset, nextProgram = 0, -1
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: name, Type: ebpf.SchedCLS, Instructions: asm.Instructions{
		asm.LoadMem(asm.R2, asm.R1, lengthOffset, asm.Word),
		asm.LoadMapValue(asm.R1, total.FD(), 0),
		asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
		asm.Mov.Imm(asm.R0, nextProgram),
		asm.Return(),
	}})
	lab.Must(t, err)
	defer program.Close()
	device, err := node.Link(linkName)
	lab.Must(t, err)
	var attached link.Link
	lab.Must(t, node.Do(func() (err error) {
		attached, err = link.AttachTCX(link.TCXOptions{Interface: device.Attrs().Index, Program: program, Attach: hook})
		return err
	}))
	t.Cleanup(func() { _ = attached.Close() })
	return func() (bytes uint64) {
		lab.Must(t, total.Lookup(uint32(0), &bytes))
		return bytes
	}
}

func TestOtherProgramsSeeHandedOffFlows(t *testing.T) {
	t.Parallel()
	n := newNeighbourhood(t)
	counters := map[string]func() uint64{
		"ingress": attachCounter(t, n.Node1, "count", n.pod.NodeLink, ebpf.AttachTCXIngress),
		"egress":  attachCounter(t, n.Node1, "count", n.pod.NodeLink, ebpf.AttachTCXEgress),
	}
	n.Node1.StartSluice(t)
	conn, _ := n.Node1.OpenInKernel(t, n.pod.Host, lab.TCP, n.services[1].ClusterIP(lab.IPv4))
	lab.Must(t, conn.Stream(1, 1_000_000))
	for hook, seen := range counters {
		if seen() < 1_000_000 {
			t.Errorf("the program on %s saw %d bytes of 1,000,000", hook, seen())
		}
	}
	expect.Output(t, n.Node1.CLI(t, "doctor"), 0, "nothing on them is in sluice's way")

	attachCounter(t, n.Node1, "cil_from_netdev", lab.Uplink, ebpf.AttachTCXIngress)
	expect.Output(t, n.Node1.CLI(t, "doctor"), 2, "cil_from_netdev, of another eBPF Service proxy")
}
