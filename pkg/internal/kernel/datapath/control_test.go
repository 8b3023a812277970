package datapath

import (
	"testing"
	"unsafe"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// BenchmarkControlCall shows what the raw system call gains over the library's Run.
func BenchmarkControlCall(b *testing.B) {
	control := newRig(b).kernel.control
	b.Run("raw", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			var message bpf.CMessage
			_ = control.call(bpf.COperationOP_FIND, &message) // there is no such flow
		}
	})
	b.Run("library", func(b *testing.B) {
		b.ReportAllocs()
		data := make([]byte, unsafe.Sizeof(bpf.CMessage{}))
		for b.Loop() {
			_, err := control.program.Run(&ebpf.RunOptions{Data: data, DataOut: data})
			must(b, err)
		}
	})
}
