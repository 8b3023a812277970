package datapath

import (
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// control calls into the flow table, by running the control program on a message.
type control struct {
	program *ebpf.Program
}

// testRun is the start of the kernel's bpf_attr for BPF_PROG_TEST_RUN.
type testRun struct {
	program, result uint32
	sizeIn, sizeOut uint32
	in, out         unsafe.Pointer
	repeat, elapsed uint32
}

// An exchange holds the buffers of one call. They are pooled, since the relay makes two calls for each connection.
type exchange struct {
	run     testRun
	message bpf.CMessage
}

var exchanges = sync.Pool{New: func() any { return new(exchange) }}

// call performs the operation on message, and leaves the reply in it.
func (c control) call(operation bpf.COperation, message *bpf.CMessage) error {
	e := exchanges.Get().(*exchange)
	defer exchanges.Put(e)
	const size = uint32(unsafe.Sizeof(e.message))
	e.message = bpf.CMessage{Call: message.Call}
	e.message.Call.Operation = uint32(operation)
	data := unsafe.Pointer(&e.message)
	e.run = testRun{program: uint32(c.program.FD()), sizeIn: size, sizeOut: size, in: data, out: data}
	// The control program never blocks, so RawSyscall can skip the Go scheduler's work around a system call.
	_, _, errno := unix.RawSyscall(unix.SYS_BPF, unix.BPF_PROG_TEST_RUN, uintptr(unsafe.Pointer(&e.run)),
		unsafe.Sizeof(e.run))
	runtime.KeepAlive(c.program)
	if errno != 0 {
		return fmt.Errorf("call the flow table: %w", errno)
	}
	*message = e.message
	return statusError(bpf.CStatus(e.run.result))
}

// on performs an operation on one flow.
func (c control) on(id contract.FlowID, operation bpf.COperation, message *bpf.CMessage) error {
	message.Call.Slot, message.Call.Generation = uint32(id), uint32(id>>32)
	return c.call(operation, message)
}

func idOf(flow *bpf.CFlow) contract.FlowID { return flowID(flow.Slot, flow.Generation) }

func flowID(slot, generation uint32) contract.FlowID {
	return contract.FlowID(generation)<<32 | contract.FlowID(slot)
}

func statusError(status bpf.CStatus) error {
	switch status {
	case bpf.CStatusSTATUS_OK:
		return nil
	case bpf.CStatusSTATUS_NO_FLOW:
		return contract.ErrNoFlow
	case bpf.CStatusSTATUS_NO_PORT:
		return contract.ErrNoPort
	case bpf.CStatusSTATUS_FULL:
		return contract.ErrFull
	case bpf.CStatusSTATUS_NO_ENDPOINT:
		return contract.ErrNoEndpoint
	case bpf.CStatusSTATUS_ANSWERED:
		return contract.ErrAnswered
	default:
		return fmt.Errorf("the flow table refused a call with status %d", status)
	}
}
